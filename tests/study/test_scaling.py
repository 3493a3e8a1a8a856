import csv
import json

import numpy as np
import pytest

from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.points import Ladder, Points

CONSTANTS = {"E": 1.8, "A": 480, "B": 2100, "alpha": 0.35, "beta": 0.37}


def true_loss(n, d):
    return 1.8 + 480 / n**0.35 + 2100 / d**0.37


def table(path, points, header="Params;Tokens;Val Loss"):
    rows = [
        ";".join(value if isinstance(value, str) else f"{value:.12g}".replace(".", ",") for value in row)
        for row in points
    ]
    path.write_text("\n".join([header, *rows]))
    return path


def grid(sizes=(1e7, 3e7, 1e8, 3e8, 1e9, 3e9), budgets=(1e18, 1e19, 1e20)):
    return [(n, c / 6 / n, true_loss(n, c / 6 / n)) for n in sizes for c in budgets]


def test_a_known_law_is_recovered_past_an_outlier(cli, tmp_path):
    points = [*grid(), (5e7, 5e9, 1.5 * true_loss(5e7, 5e9))]
    (found,) = cli.json("scaling", table(tmp_path / "a.csv", points), "--budget=1e19", "--plot", tmp_path / "a.pdf")[
        "results"
    ]
    assert [found[name] for name in CONSTANTS] == pytest.approx(list(CONSTANTS.values()), rel=0.05)
    sizes = np.geomspace(1e7, 1e10, 10_000)
    best = sizes[true_loss(sizes, 1e19 / 6 / sizes).argmin()]
    assert found["optimal"]["parameters"] == pytest.approx(best, rel=0.02)
    assert 6 * found["optimal"]["parameters"] * found["optimal"]["tokens"] == pytest.approx(1e19)
    assert found["isoflop"]["minima"][1]["parameters"] == pytest.approx(best, rel=0.1)
    assert found["holdout"]["compute_ratio"] == pytest.approx(10) and abs(found["holdout"]["error"]) < 0.005
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(("tokens_per_parameter", "side"), [(0.2, "below"), (20, None), (2000, "above")])
def test_a_best_size_that_no_run_is_near_is_named(cli, tmp_path, tokens_per_parameter, side):
    runs = [(n, length * tokens_per_parameter * n) for n in (1e8, 2e8, 4e8) for length in (0.5, 1, 2)]
    rows = [(n, d, true_loss(n, d * gain), name) for n, d in runs for name, gain in (("old", 1), ("new", 1.5))]
    found = cli.json("scaling", table(tmp_path / "a.csv", rows, "N;D;loss;kind"), "--by=kind", "--baseline=old")
    sides = [warning.split("best size is ")[1].split()[0] for warning in found["warnings"] if "best size" in warning]
    assert sides == ([side, side] if side else [])


def test_settings_must_be_named_and_thin_ladders_are_refused(cli, tmp_path):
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
        "falls with neither": [(n, d, 1 / true_loss(n, d)) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10, 1e11)],
        "3 model sizes span 1.2x": grid(sizes=(1e8, 1.1e8, 1.2e8)),
        "in step with size": [(n, 20 * n, true_loss(n, 20 * n)) for n in np.geomspace(1e7, 1e9, 8)],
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


def noisy(points, noise, seed=0):
    rng = np.random.default_rng(seed)
    return [(n, d, loss * (1 + noise * rng.normal()), *rest) for n, d, loss, *rest in points]


def crossed(sizes=(2e7, 6e7, 2e8), ratios=(5, 20, 80), loss=true_loss):
    return [(n, ratio * n, loss(n, ratio * n)) for n in sizes for ratio in ratios]


def as_ladder(rows, **fields):
    n, d, loss = np.array(rows).T
    return Ladder(Points(n, d, 6 * n * d, loss), **fields)


def test_intervals_from_six_runs_hold_the_true_exponent():
    held = []
    for seed in range(22):
        fit = Fit(as_ladder(noisy(crossed(ratios=(8, 60)), 0.005, seed)))
        low, high = fit.constants()["intervals"]["alpha"]
        held.append(low <= CONSTANTS["alpha"] <= high)
    assert sum(held) >= 19


def test_copies_seeds_and_cool_downs_are_not_independent_runs(cli, tmp_path):
    rows = noisy(crossed(), 0.005)
    (once,) = cli.json("scaling", table(tmp_path / "a.csv", rows))["results"]
    pasted = cli.json("scaling", table(tmp_path / "a.csv", rows * 5))
    assert pasted["results"] == [once] and "36 of 45 runs are exact copies" in pasted["warnings"][0]

    (seeds,) = cli.json("scaling", table(tmp_path / "a.csv", noisy(rows * 5, 1e-5)))["results"]
    assert (seeds["runs"], seeds["points"]) == (45, 9)
    assert np.ptp(seeds["intervals"]["alpha"]) == pytest.approx(np.ptp(once["intervals"]["alpha"]), rel=0.25)

    smooth = noisy(crossed(), 0.0003)
    apart, branched = (Fit(as_ladder(smooth, has_cool_downs=flag)).constants() for flag in (False, True))
    assert np.ptp(branched["intervals"]["alpha"]) > 2 * np.ptp(apart["intervals"]["alpha"])


def test_isoflop_minima_survive_a_steep_arm_and_an_edge_is_named(cli, tmp_path):
    def loss(n, budget):
        offset = np.log(n / (0.1 * budget**0.5))
        return 20 / budget**0.05 * (1 + 0.02 * offset**2 + 0.03 * max(0, offset - 1) ** 4)

    budgets = (1e15, 1e17, 1e18, 1e19)
    rows = [(n, c / 6 / n, loss(n, c)) for c in budgets for n in np.geomspace(1e7, 1e9, 11)]
    arguments = "scaling", table(tmp_path / "a.csv", rows), "--method=isoflop"
    (found,) = cli.json(*arguments, "--plot", tmp_path / "a.png")["results"]
    low, high = found["isoflop"]["interval"]
    assert found["isoflop"]["exponent"] == pytest.approx(0.5, abs=0.01) and low < 0.5 < high and "alpha" not in found
    assert found["isoflop"]["left_out"] == [{"flops": pytest.approx(1e15), "best": "smallest"}]
    assert "The budget 1e+15 is left out" in cli(*arguments).out

    (two_budgets,) = cli.json("scaling", table(tmp_path / "a.csv", rows[22:]), "--method=isoflop")["results"]
    assert np.ptp(two_budgets["isoflop"]["interval"]) > high - low
    assert "0 budgets have" in cli.refusal("scaling", table(tmp_path / "a.csv", rows[:11]), "--method=isoflop")


def two_groups(better, rows=crossed):
    return [(*row, "old") for row in rows(loss=true_loss)] + [(*row, "new $x") for row in rows(loss=better)]


def test_tokens_that_count_double_give_a_multiplier_of_two(cli, tmp_path):
    rows = noisy(two_groups(lambda n, d: true_loss(n, 2 * d)), 0.0005)
    rows = [(*row, 6e-12 * row[0] * row[1] * (1 if row[3] == "old" else 4)) for row in rows]
    arguments = "scaling", table(tmp_path / "a.csv", rows, "N;D;loss;idea;seconds"), "--by=idea", "--baseline=old"
    found = cli.json(*arguments, "--budget=1e24", "--plot", tmp_path / "a.pdf", "--out", tmp_path / "a.tex")
    *_, far = found["multipliers"]
    measured = [row for row in found["multipliers"] if not row["extrapolated"]]
    assert len(measured) >= 2 and far["extrapolated"] and far["flops"] == 1e24
    for row in measured:
        assert row["group"] == "new $x" and row["multiplier"] == pytest.approx(2, rel=0.03)
        assert 1.6 < row["interval"][0] < 2 < row["interval"][1] < 2.5 < (far["interval"][1] or np.inf)
    assert [trend["direction"] for trend in found["trends"]] == ["unclear"]
    assert r"new \$x" in (tmp_path / "a.tex").read_text()

    timed = cli.json(*arguments, "--cost=seconds")["multipliers"]
    assert np.median([row["multiplier"] for row in timed]) == pytest.approx(0.5, rel=0.05) and "seconds" in timed[0]


def test_multipliers_over_tokens_alone_say_how_they_change_with_size(cli, tmp_path):
    gains = {1e8: 1.6, 3e8: 1.4, 1e9: 1.1}
    rows = two_groups(lambda n, d: true_loss(n, gains[n] * d), lambda loss: crossed(gains, (10, 20, 40, 80, 160), loss))
    rows.append((1e8, 1e9, 3.5, "once"))
    arguments = "scaling", table(tmp_path / "a.csv", noisy(rows, 0.0002), "N;D;loss;idea"), "--by=idea"
    found = cli.json(*arguments, "--baseline=old", "--within=N", "--plot", tmp_path / "a.png")
    assert [row["extrapolated"] for row in found["multipliers"]] == [False, False, False, False, True] * 3
    for row in found["multipliers"]:
        assert row["multiplier"] == pytest.approx(gains[float(row["within"])], rel=0.04)
    assert [(trend["scale"], trend["direction"]) for trend in found["trends"]] == [("parameters", "shrinks")]
    assert "once, 100000000 is left out" in found["warnings"][0]
    assert not cli.json(*arguments, "--baseline=old", "--within=N", "--only=new $x")["warnings"]
    assert "is none of: old, new $x, once" in cli.refusal(*arguments, "--baseline=olde")
    assert "need --by KEY --baseline" in cli.refusal(*arguments, "--within=N")


def test_a_forecast_widens_with_distance_and_gives_a_score(cli, tmp_path):
    def accuracy(loss):
        return 0.25 + 6 * np.exp(-1.2 * loss)

    rows = [(*row, accuracy(row[2])) for row in crossed(sizes=(2e7, 6e7, 2e8, 6e8))]
    arguments = "scaling", table(tmp_path / "a.csv", noisy(rows, 0.001), "N;D;loss;accuracy")
    runs = [(2e8, 4e9), (2e9, 1e11), (2e10, 1e12)]
    flags = [f"--predict={n}:{d}" for n, d in runs]
    (found,) = cli.json(*arguments, *flags, "--score=accuracy", "--plot", tmp_path / "a.pdf")["results"]
    for run, prediction in zip(runs, found["predictions"], strict=True):
        assert prediction["interval"][0] < true_loss(*run) < prediction["interval"][1]
        assert prediction["score_interval"][0] < accuracy(true_loss(*run)) < prediction["score_interval"][1] <= 1
    near, far, farther = (np.ptp(prediction["interval"]) for prediction in found["predictions"])
    assert near < far < farther < 0.3
    assert found["predictions"][1]["score"] == pytest.approx(accuracy(true_loss(*runs[1])), abs=0.02)
    assert found["holdout"]["within_interval"] == found["holdout"]["left_out"]
    for text in ("1e9", "1e9:nan", "a:b", "0:1"):
        assert "is PARAMETERS:TOKENS" in cli.refusal(*arguments, "--predict", text)


def test_a_score_in_percent_or_an_error_rate_is_not_cut_to_a_share(cli, tmp_path):
    def accuracy(loss):
        return 25 + 600 * np.exp(-1.2 * loss)

    rows = [(*row, accuracy(row[2]), 100 - accuracy(row[2])) for row in crossed()]
    arguments = "scaling", table(tmp_path / "a.csv", rows, "N;D;loss;accuracy;error"), "--predict=4e8:2e10"
    expected = accuracy(true_loss(4e8, 2e10))
    for name, value in {"accuracy": expected, "error": 100 - expected}.items():
        (found,) = cli.json(*arguments, f"--score={name}")["results"]
        assert found["predictions"][0]["score"] == pytest.approx(value, abs=1.5)


def test_a_gap_between_two_data_sets_is_no_trend(cli, tmp_path):
    rows = []
    for data, gain, sizes in (("web", 1.2, (2e7, 6e7, 2e8, 6e8)), ("code", 2.0, (2e7, 6e7, 2e8))):
        groups = two_groups(
            lambda n, d, gain=gain: true_loss(n, gain * d), lambda loss, sizes=sizes: crossed(sizes, loss=loss)
        )
        rows += [(*row, data) for row in groups]
    path = table(tmp_path / "a.csv", rows, "N;D;loss;idea;data")
    (trend,) = cli.json("scaling", path, "--by=idea", "--baseline=old", "--within=data")["trends"]
    assert trend["scale"] == "flops" and trend["factor_per_tenfold"] == pytest.approx(1, abs=0.02)


def test_what_the_runs_cannot_give_is_not_made_up(cli, tmp_path):
    rows = [(*row, row[1] / row[0] ** 0.2) for row in two_groups(lambda n, d: true_loss(n, d) / 5)]
    arguments = "scaling", table(tmp_path / "a.csv", rows, "N;D;loss;idea;seconds"), "--by=idea", "--baseline=old"
    assert "give chip-seconds" in cli.refusal(*arguments, "--cost=seconds")
    unreached = cli.json(*arguments)
    assert {row["multiplier"] for row in unreached["multipliers"]} == {None} and not unreached["trends"]

    any_size = table(tmp_path / "a.csv", crossed(loss=lambda n, d: true_loss(1e8, d)))
    assert cli.json("scaling", any_size, "--budget=1e20")["results"][0]["optimal"] is None


def test_held_out_runs_that_miss_widen_the_forecast(cli, tmp_path):
    def width(loss):
        rows = noisy(crossed(sizes=(2e7, 6e7, 2e8, 6e8), loss=loss), 0.0005)
        (found,) = cli.json("scaling", table(tmp_path / "a.csv", rows), "--predict=6e9:5e11")["results"]
        return np.ptp(found["predictions"][0]["interval"])

    assert width(lambda n, d: true_loss(n, d) * (1.04 if n * d > 7e18 else 1)) > 2 * width(true_loss)


def test_runs_on_one_line_forecast_only_along_it(cli, tmp_path):
    path = table(tmp_path / "a.csv", crossed(sizes=np.geomspace(1e7, 1e9, 6), ratios=(20,)))
    (found,) = cli.json("scaling", path, "--predict=3e9:6e10")["results"]
    assert found["predictions"][0]["loss"] == pytest.approx(true_loss(3e9, 6e10), rel=0.002)
    assert "which is off it" in cli.refusal("scaling", path, "--predict=3e9:6e11")


@pytest.mark.parametrize(
    ("column", "value", "flags", "warning"),
    [
        ("warmup_tokens", lambda n, d: 1e8, [], "3 of 9 runs spend over 25%"),
        ("warmup_tokens", lambda n, d: 0.01 * d, [], None),
        ("lr", lambda n, d: 1e-3, [], "every size has the rate 0.001"),
        ("lr", lambda n, d: 1 / n**0.5, [], None),
        ("epochs", lambda n, d: d / 9e8, [], "2 of 9 runs read their text more than 4 times"),
        ("params_no_embed", lambda n, d: n - 1e7, ["--count=non-embedding"], "as little as 50% of 6 N D"),
        ("params_no_embed", lambda n, d: n - 1e7, [], None),
    ],
)
def test_a_ladder_s_pitfalls_are_named(cli, tmp_path, column, value, flags, warning):
    rows = [(n, d, loss, value(n, d)) for n, d, loss in crossed(ratios=(5, 19, 40))]
    found = cli.json("scaling", table(tmp_path / "a.csv", rows, f"params;D;loss;{column}"), *flags)["warnings"]
    assert any(warning in text for text in found) if warning else not found


def test_a_best_rate_at_the_edge_is_named(cli, tmp_path):
    rows = [(n, d, loss + abs(rate - (2 if n > 2e7 else 4)), rate) for n, d, loss in crossed() for rate in (1, 2, 4)]
    found = cli.json("scaling", table(tmp_path / "a.csv", rows, "N;D;loss;lr"), "--best-of=lr")
    assert found["warnings"] == [
        "in 3 of 9 runs the best rate is the highest or lowest tried, so they may be undertuned"
    ]


@pytest.mark.real_data
def test_porian_s_exponents(cli, real_data):
    found = cli.json("scaling", real_data / "scaling-porian/isoflops.csv", "--by=setting", "--method=isoflop")
    exponents = [result["isoflop"]["exponent"] for result in found["results"]]
    assert exponents == pytest.approx([0.835, 0.706, 0.602, 0.571, 0.497], abs=0.01)


@pytest.mark.real_data
def test_muon_s_multipliers_are_those_of_wen_et_al(cli, real_data):
    path = real_data / "optimizers-fantastic/runs.csv"
    found = cli.json("scaling", path, "--by=optimizer", "--baseline=adamw", "--within=size")
    measured = [row for row in found["multipliers"] if row["group"] == "muon" and not row["extrapolated"]]
    expected = [1.43, 1.34, 1.31, 1.30, 1.31, 1.21, 1.18, 1.20, 1.30, 1.23, 1.23, 1.18, 1.12, 1.13]
    assert [row["multiplier"] for row in measured] == pytest.approx(expected, abs=0.04)
    assert next(trend for trend in found["trends"] if trend["group"] == "muon")["direction"] == "shrinks"


@pytest.mark.real_data
@pytest.mark.parametrize("corpus", ["c4_original", "rpj", "rw_original"])
def test_forecasts_hold_the_largest_runs_of_gadre_et_al(cli, real_data, tmp_path, corpus):
    with (real_data / "scaling-overtraining/runs.csv").open() as file:
        records = [record for record in csv.DictReader(file) if record["train_set"] == corpus]
    rows = [tuple(float(record[key]) for key in ("params", "tokens", "loss_c4_val")) for record in records]
    for n, d, loss in sorted(rows, key=lambda row: row[0] * row[1])[-2:]:
        smaller = [row for row in rows if 10 * row[0] * row[1] <= n * d]
        (found,) = cli.json("scaling", table(tmp_path / "a.csv", smaller), f"--predict={n}:{d}")["results"]
        (prediction,) = found["predictions"]
        assert prediction["interval"][0] < loss < prediction["interval"][1] and np.ptp(prediction["interval"]) < 0.5
