import json

import numpy as np
import pytest
from scipy import stats

from bertgpt.study import scaling, significance

TRUE = scaling.Law(1.8, 480, 2100, 0.35, 0.37)


def judge(values, lower=True):
    by_variant = {str(n): dict(enumerate(row)) for n, row in enumerate(values)}
    return significance.compare_to_baseline({"m": by_variant}, "0", {"m": lower})


def test_identical_variants_are_told_apart_in_under_six_percent_of_sweeps():
    draws = np.random.default_rng(0).standard_normal((10_000, 5, 3))
    wrong = np.mean([any(row["verdict"] in ("better", "worse") for row in judge(x[1:] + 5 * x[0])) for x in draws])
    assert 0.03 < wrong < 0.06, wrong


def test_a_shift_of_three_deviations_is_found_with_five_seeds():
    draws = np.random.default_rng(0).standard_normal((2000, 4, 5)) + [[0], [3 * 2**0.5], [0], [0]]  # noqa: RUF005
    found = np.mean([judge(x)[1]["verdict"] == "worse" for x in draws])
    assert found >= 0.9, found


def test_the_figures_are_those_of_a_paired_t_test_under_holm():
    values = np.array([[1.0, 2.0, 3.0], [0.5, 1.52, 2.49], [1.1, 1.9, 3.2]])
    base, clear, unclear = judge(values)
    assert base["interval"] == pytest.approx(list(stats.ttest_1samp(values[0], 0).confidence_interval()))
    assert clear["p"] == pytest.approx(2 * stats.ttest_rel(values[1], values[0]).pvalue)
    assert [row["verdict"] for row in (base, clear, unclear, judge(values, False)[1])] == [
        None,
        "better",
        "within noise",
        "worse",
    ]
    for factor, verdict in ((0.99, "within noise"), (1.01, "worse")):
        shifted = values[2] - unclear["difference"] + factor * unclear["detectable"]
        assert judge([*values[:2], shifted])[2]["verdict"] == verdict


def test_one_seed_gives_no_verdict_and_a_missing_one_is_left_out_of_its_pair():
    assert [(row["verdict"], row["interval"], row["difference"]) for row in judge([[1], [9]])] == [
        (None, None, None),
        (None, None, 8),
    ]
    rows = significance.compare_to_baseline({"m": {"a": {0: 1, 1: 50, 2: 3}, "b": {0: 2, 2: 4.01}}}, "a", {"m": True})
    assert rows[1]["difference"] == pytest.approx(1.005)


def test_a_difference_that_no_seed_moves_gets_no_verdict():
    assert judge([[3, 3, 3], [2.9, 2.9, 2.9]])[1]["verdict"] is None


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
