import json

import numpy as np
import pytest

from bertgpt.study import scaling

TRUE = scaling.Law(1.8, 480, 2100, 0.35, 0.37)


def table(path, points, header="Params;Tokens;Val Loss"):
    rows = [";".join(f"{value:.12g}".replace(".", ",") for value in row) for row in points]
    path.write_text("\n".join([header, *rows]))
    return path


def grid(sizes=(1e7, 3e7, 1e8, 3e8, 1e9, 3e9), budgets=(1e18, 1e19, 1e20)):
    return [(n, c / 6 / n, TRUE(n, c / 6 / n)) for n in sizes for c in budgets]


def test_a_known_law_is_recovered_past_an_outlier(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "RESAMPLES", 30)
    points = [*grid(), (5e7, 5e9, 1.5 * TRUE(5e7, 5e9))]
    (found,) = cli.json("scaling", table(tmp_path / "a.csv", points), "--budget=1e19", "--plot", tmp_path / "a.pdf")[
        "results"
    ]
    assert [found[name] for name in TRUE._fields] == pytest.approx(list(TRUE), rel=0.05)
    sizes = np.geomspace(1e7, 1e10, 10_000)
    best = sizes[TRUE(sizes, 1e19 / 6 / sizes).argmin()]
    assert found["optimal"]["parameters"] == pytest.approx(best, rel=0.02)
    assert 6 * found["optimal"]["parameters"] * found["optimal"]["tokens"] == pytest.approx(1e19)
    assert found["isoflop"]["minima"][1]["parameters"] == pytest.approx(best, rel=0.1)
    assert found["holdout"]["compute_ratio"] == pytest.approx(10) and abs(found["holdout"]["error"]) < 0.005
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_settings_must_be_named_and_thin_ladders_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "RESAMPLES", 3)
    both = table(
        tmp_path / "a.csv",
        [(n, d, loss + worse, rate) for n, d, loss in grid() for rate, worse in ((1, 0.3), (2, 0))],
        "N;D;loss;rate",
    )
    assert "also differ in 'rate'" in cli.refusal("scaling", both)
    assert [(fit["group"], round(fit["E"], 2)) for fit in cli.json("scaling", both, "--by=rate")["results"]] == [
        ("1", 2.1),
        ("2", 1.8),
    ]
    assert cli.json("scaling", both, "--best-of=rate")["results"][0]["E"] == pytest.approx(1.8, abs=0.01)
    for message, points in {
        "too few": grid()[:5],
        "2 model sizes": grid(sizes=(1e7, 1e9), budgets=np.geomspace(1e18, 1e20, 20)),
        "falls with neither": [(n, d, 1 / TRUE(n, d)) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10, 1e11)],
        "3 model sizes span 1.2x": grid(sizes=(1e8, 1.1e8, 1.2e8)),
        "in step with size": [(n, 20 * n, TRUE(n, 20 * n)) for n in np.geomspace(1e7, 1e9, 8)],
        "line 2: loss must be above 0": [(1, 1, 0), *grid()],
    }.items():
        assert message in cli.refusal("scaling", table(tmp_path / "b.csv", points))


@pytest.mark.real_data
def test_the_chinchilla_points_give_the_published_refit(cli, real_data):
    folder = real_data / "scaling-chinchilla"
    (found,) = cli.json("scaling", folder / "svg_extracted_data.csv", "--drop-highest=5")["results"]
    published = json.loads((folder / "fitted_constants.json").read_text())
    for name in ("E", "alpha", "beta"):
        assert found[name] == pytest.approx(published["epoch_grid_lbfgs_huber_fit"][name], abs=0.002)
        assert np.ptp(found["intervals"][name]) / 3.92 == pytest.approx(
            published["epoch_bootstrap_standard_error"][name], rel=0.3
        )
