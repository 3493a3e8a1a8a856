import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from bertgpt.study import grids, significance, verdicts
from bertgpt.study.significance import Until
from bertgpt.utils import metric, usercode

LOSS = metric.of("loss")
ACCURACY = metric.of("accuracy")
ERROR_RATES = Path(__file__).parents[2] / "experiments/benchmarks/error_rates.py"


def judge(values, measure=LOSS, until=None, diverged=()):
    """The first row of `values` is the baseline's. `diverged` has (variant, seed) pairs, as has each None."""
    samples = {}
    for index, row in enumerate(values):
        finite = {seed: value for seed, value in enumerate(row) if value is not None}
        lost = {seed for seed, value in enumerate(row) if value is None or (index, seed) in diverged}
        samples[str(index)] = verdicts.Sample(finite, frozenset(lost))
    controls = dict.fromkeys(list(samples)[1:], "0")
    return verdicts.judge([verdicts.Measured(measure, samples, controls)], until)


def noisy(mean, seeds=3, spread=0.01, draw=0):
    return (mean + spread * np.random.default_rng(draw).standard_normal(seeds)).tolist()


@pytest.mark.parametrize("spreads", [[1, 1, 1], [1, 10, 1]])
def test_error_rates_hold_over_repeated_looks(spreads):
    share_with = usercode.load_object(ERROR_RATES, "share_with")
    spreads = np.array(spreads)
    assert 0.03 < share_with(("better", "worse"), np.zeros(3), spreads, 3, None, 1500) < 0.065
    assert 0.02 < share_with(("better", "worse"), np.zeros(3), spreads, 8, 1.0, 1000) < 0.06
    assert 0 < share_with(("equivalent",), np.array([0, 1, 1]), spreads, 8, 1.0, 1000) < 0.06


def test_a_shift_of_three_deviations_among_seven_variants_is_found_within_eight_seeds():
    share_with = usercode.load_object(ERROR_RATES, "share_with")
    assert share_with(("worse",), np.array([0, 3, 0, 0, 0, 0, 0]), np.ones(7), 8, 1.0, 400) >= 0.9


def test_the_figures_are_those_of_a_paired_t_test_under_holm():
    values = np.pi + np.array([[1.0, 2.0, 3.0], [0.5, 1.52, 2.49], [1.1, 1.9, 3.2]])
    base, clear, unclear = judge(values)
    assert base["interval"] == pytest.approx(list(stats.ttest_1samp(values[0], 0).confidence_interval()))
    assert clear["p"] == pytest.approx(2 * stats.ttest_rel(values[1], values[0]).pvalue)
    assert [row["verdict"] for row in (base, clear, unclear)] == [None, "better", "within noise"]
    assert judge(values, metric.Metric("gain", lower_is_better=False))[1]["verdict"] == "worse"
    for factor, verdict in ((0.99, "within noise"), (1.01, "worse")):
        shifted = values[2] - unclear["difference"] + factor * unclear["detectable"]
        assert judge([*values[:2], shifted])[2]["verdict"] == verdict


def test_equivalence_is_two_one_sided_tests():
    differences = noisy(0.01, seeds=5)
    below = stats.ttest_1samp(differences, 0.03, alternative="less").pvalue
    above = stats.ttest_1samp(differences, -0.03, alternative="greater").pvalue
    assert significance.sample_mean(differences).equivalence_p_value(0.03) == pytest.approx(max(below, above))


def test_seeds_go_only_to_an_open_comparison_and_its_control():
    until = Until.planned(0.1, 3, 8)
    assert until.looks == [3, 5, 8] and sum(until.alpha_shares.values()) == pytest.approx(1)
    rows = judge([noisy(4), noisy(3, draw=1), noisy(4, spread=0.003, draw=2), noisy(4, spread=1, draw=3)], until=until)
    assert [row["verdict"] for row in rows] == [None, "better", "equivalent", "within noise"]
    assert verdicts.seeds_wanted(rows) == {"0": 5, "3": 5}
    assert not verdicts.seeds_wanted(judge([noisy(4, 8), noisy(4, 8, spread=1, draw=3)], until=until))


def test_one_seed_gives_no_verdict_and_a_missing_one_is_left_out_of_its_pair():
    rows = judge([[1], [9]])
    assert [(row["verdict"], row["interval"], row["difference"]) for row in rows] == [(None,) * 3, (None, None, 8)]
    assert judge([[1, 50, 3], [2, None, 4.01]])[1]["difference"] == pytest.approx(1.005)


@pytest.mark.parametrize("control", [[3, 3, 3], noisy(3)])
def test_a_difference_that_no_seed_moves_gets_no_verdict(control):
    assert judge([control, [value - 0.1 for value in control]])[1]["verdict"] is None


@pytest.mark.parametrize("examples, kind", [(100, float), (277, float), (872, np.float32)])
def test_a_metric_that_moves_in_steps_shows_no_less_spread_than_its_step(examples, kind):
    def accuracies(*correct):
        return [float(kind(count / examples)) for count in correct]

    _, one_more = judge([accuracies(80, 81, 82), accuracies(81, 82, 83)], ACCURACY)
    assert one_more["verdict"] == "within noise"
    assert one_more["p"] == pytest.approx(2 * stats.t.sf(math.sqrt(3), df=2), rel=1e-3)
    assert judge([accuracies(80, 81, 82), accuracies(90, 91, 92)], ACCURACY)[1]["verdict"] == "better"


def test_a_diverged_seed_counts_against_its_variant():
    assert judge([noisy(4), [None] * 3])[1]["verdict"] == "worse"
    assert judge([noisy(4), [9, 30, 200]], diverged={(1, 0), (1, 1), (1, 2)})[1]["verdict"] == "worse"
    assert judge([[None] * 3, noisy(4)])[1]["verdict"] == "better"
    _, lucky = judge([noisy(4, 5), [None, *noisy(3, 4)]])
    assert (lucky["verdict"], lucky["withheld"], lucky["diverged"]) == (None, "better", 1)
    assert judge([noisy(4, 5), [None, *noisy(5, 4)]])[1]["verdict"] == "worse"
    assert judge([noisy(4, 5), [None, *noisy(4, 4)]], until=Until(1.0, [5]))[1]["withheld"] == "equivalent"


def test_intervals_stay_in_the_range_of_the_metric():
    base, other = judge([[0.5, -0.2], [-0.6, 0.9]], metric.of("sts/spearman"))
    assert base["interval"] == [-1, 1] and other["difference_interval"] == [-2, 2]
    (percentages,) = judge([[80, 82]], ACCURACY)
    assert percentages["interval"] == pytest.approx([68.29, 93.71], abs=0.01)


def test_standard_metrics_have_their_directions():
    lower = ["own/nll", "wer", "valid/ema_loss", "unigram_loss", "eval/books/perplexity"]
    higher = ["loss_probe/accuracy", "recall@5", "bleu", "answer"]
    assert [metric.of(name).lower_is_better for name in lower + higher] == [True] * 5 + [False] * 4


def test_a_papers_table_has_the_paired_margin_and_marks_every_baseline():
    common = {"metric": "loss", "seeds": 3, "mean": 2.0, "interval": None, "difference": None, "verdict": None}
    tested = {
        "against": "b",
        "difference": -0.1,
        "difference_interval": [-0.125, -0.075],
        "p": 0.01,
        "verdict": "better",
    }
    rows = [common | {"variant": "a"}, common | {"variant": "b"}, common | tested | {"variant": "c"}]
    latex = grids.of_verdicts(rows, "a", []).latex()
    assert r"$-0.100 \pm 0.025$ & b & $0.01$ & better" in latex and latex.count("(baseline)") == 2


def test_latex_aligns_the_decimals_of_each_metric_apart():
    def row(metric, mean, margin):
        return {"metric": metric, "mean": mean, "95%": grids.Interval([mean - margin, mean + margin])}

    rows = [row("perplexity", 17.333, 1.37), row("accuracy", 0.9, 0.021), row("accuracy", 0.0, 0.0)]
    rows.append(row("loss", 2.5, float("nan")))
    assert grids.Grid(rows).latex().splitlines()[4:8] == [
        r"perplexity & $17.3 \pm 1.4$ \\",
        r"accuracy & $0.900 \pm 0.021$ \\",
        r"accuracy & $0.000 \pm 0.000$ \\",
        r"loss & $2.5$ \\",
    ]


def test_latex_has_booktabs_rules_and_a_mean_with_its_margin():
    rows = [
        {"variant": "a", "mean": 4.12345, "interval": grids.Interval([4.1, 4.1469]), "rate": 3e-5},
        {"variant": "b", "mean": 0.9, "interval": grids.Interval([0.6, 1.0]), "rate": -0.5},
    ]
    assert grids.Grid(rows).latex().splitlines()[:7] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"variant & mean & rate \\",
        r"\midrule",
        r"a & $4.123 \pm 0.023$ & $3 \times 10^{-5}$ \\",
        r"b & $0.900^{+0.100}_{-0.300}$ & $-0.5$ \\",
        r"\bottomrule",
    ]
    (same,) = judge([[0.7] * 3], ACCURACY)
    assert r"$0.7 \pm 0$" in grids.Grid([{"mean": same["mean"], "95%": grids.Interval(same["interval"])}]).latex()
