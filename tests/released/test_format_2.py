"""A run, an export and a sweep in format 2, with the figures that they gave when they were written.

The run has a user's layer with an import, experts, one of Optax's optimizers with bfloat16 state, an average of the
weights and a history of spikes. It reads the corpus of format 1. The sweep was tuned, and has lost its runs, for size.
"""

import pytest
from helpers import released, results

CODE = "--code=own-run/code/layer.py"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(released(tmp_path, "format-1", "format-2"))


@pytest.mark.parametrize(
    "model, expected", [("own-run", -46.48565), ("own-run@ema", -46.57057), ("own-export", -46.57057)]
)
def test_they_load(cli, model, expected):
    (found,) = cli.json("score", model, "The cat purrs", CODE)["results"]
    assert found == {"log_probability": pytest.approx(expected, abs=1e-3), "tokens": 8}


@pytest.mark.slow
def test_the_run_resumes(cli):
    cli("train", "--config=own-run", CODE, "--config.steps=8", "--workdir=own-run")
    last = results("own-run")[-1]
    assert (last["train/loss"], last["train/balance_loss"]) == pytest.approx((5.47532, 0.020345), rel=1e-4)


def test_the_sweep_is_judged_by_its_plan_and_found_to_be_finished(cli):
    resumed = cli.json("sweep", "longer.py", "--until=1e-4", "--workdir=tuned-sweep")
    for found in (cli.json("report", "tuned-sweep")["sweeps"][0], resumed):
        long = found["results"][1]
        assert (long["p"], long["verdict"]) == (pytest.approx(0.0454432), "worse")
        assert long["tuned"] == {"then.classify.optim.lr": 0.01}
