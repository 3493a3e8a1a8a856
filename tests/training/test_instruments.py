"""Sown values, z-loss, the layers' statistics, warnings, callbacks and evaluations during training."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import EXAMPLES, OWN, flags, make_job, results, stories, write_jsonl

import bertgpt
from bertgpt.model.stacking import unstack
from bertgpt.training import metrics, spikes
from bertgpt.training.setup import make_trainer, measuring_layers


def first_step(trainer, batch):
    return trainer.step(trainer.new_state(0), batch, np.uint32(0), np.uint32(0), np.float32(0.01))


@pytest.mark.parametrize("keys", [{"unroll": True}, {"unroll": False, "remat": "full", "accumulate": 4}])
def test_sown_losses_add_over_layers_and_metrics_average_without_padding(text, keys):
    job = make_job("gpt", text, model__decoder_layers=2, model__mlp__name=f"{OWN}:Position", **keys)
    batch = job.data.loader.at(0).batch
    batch.decoder.segments[0, 3:] = 0
    batch.targets["tokens"].weights[1] = 0  # As in a row that only fills a batch up.
    is_real = batch.decoder.segments > 0
    is_real[1] = False

    trainer = make_trainer(job)
    with trainer.tracing():
        _, forward = jax.jit(trainer.gradients)(
            trainer.new_state(0).params, batch, jax.random.split(jax.random.key(0), 8)
        )
    expected = (1 + 2) * batch.decoder.positions[is_real].mean()
    assert forward.means == pytest.approx({"train/position_loss": expected, "train/depth": 0.5}, rel=1e-5)
    assert forward.loss == pytest.approx(forward.losses["tokens"] / batch.targets["tokens"].weights.sum() + expected)


def test_z_loss_is_in_the_gradient_and_not_in_the_loss(text):
    job = make_job("gpt", text, task__z_loss=0.1, model__decoder_layers=1, loss_chunk=100, model__dropout=0)
    trainer = make_trainer(job)
    batch = job.data.loader.at(0).batch
    params = trainer.new_state(0).params
    target = batch.targets["tokens"]

    def by_hand(params):
        model = job.model.module.bind({"params": params})
        logits = model.logits(model(batch))
        loss = jnp.average(
            optax.softmax_cross_entropy_with_integer_labels(logits, target.labels), weights=target.weights
        )
        z_loss = 0.1 * jnp.average(jax.nn.logsumexp(logits, -1) ** 2, weights=target.weights)
        return loss + z_loss, (loss, z_loss)

    expected, (loss, z_loss) = jax.jit(jax.grad(by_hand, has_aux=True))(params)
    found, forward = jax.jit(trainer.gradients)(params, batch, jax.random.split(jax.random.key(0), 8))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
    assert (forward.loss, forward.means["train/z_loss"]) == pytest.approx((float(loss), float(z_loss)), rel=1e-5)


def test_a_loss_term_with_no_target_is_weighed_as_the_tokens_are(text):
    job = make_job("gpt", text, task__name=f"{OWN}:WithPenalty", model__decoder_layers=1)
    _, result = first_step(make_trainer(job), job.data.loader.at(0).batch)
    assert result.losses["penalty"] / result.weights["penalty"] == 2


def test_layer_statistics_are_those_worked_out_by_hand(text):
    keys = {"model__decoder_layers": 2, "model__dropout": 0, "model__init_std": 0.3, "unroll": False, "accumulate": 2}
    job = make_job("gpt", text, **keys)
    trainer = make_trainer(job)
    batch = job.data.loader.at(0).batch
    assert batch.decoder.segments.all()
    old = unstack(trainer.new_state(0).params)
    state, result = first_step(measuring_layers(trainer), batch)
    found = jax.tree.map(float, result.metrics)

    model = job.model.module.bind({"params": old})
    x_BLD = model.run("decoder", batch.decoder, until=1)
    assert found["layers/activation_rms/decoder.0"] == pytest.approx(
        np.sqrt(np.square(x_BLD).mean(-1)).mean(), rel=1e-4
    )

    layer = old["decoder"]["layer_1"]
    q, k = (jax.nn.standardize(x_BLD) @ layer["self"][name]["kernel"] for name in ("query", "key"))
    heads = job.model.arch.heads
    scores = (
        np.einsum("blhk,bshk->bhls", q.reshape(8, 32, heads, -1), k.reshape(8, 32, heads, -1)) / (32 / heads) ** 0.5
    )
    segments = batch.decoder.segments
    is_visible = np.tril(segments[:, :, None] == segments[:, None])[:, None]
    assert found["layers/max_attention_logit/decoder.1"] == pytest.approx(
        float(np.where(is_visible, scores, -99).max()), rel=1e-3
    )

    update = optax.tree.norm(optax.tree.sub(unstack(state.params)["decoder"]["layer_1"], layer))
    assert found["layers/update_norm/decoder.1"] == pytest.approx(float(update), rel=1e-4)
    assert found["layers/update_ratio/decoder.1"] == pytest.approx(float(update / optax.tree.norm(layer)), rel=1e-4)
    grad_norms = [value for name, value in found.items() if name.startswith("layers/grad_norm/")]
    assert len(grad_norms) == 4 and np.linalg.norm(grad_norms) == pytest.approx(float(result.grad_norm), rel=1e-4)


def test_a_spike_is_warned_of_once_and_noise_is_not(capsys):
    watcher = spikes.Watcher()
    for step in range(1, 100):
        watcher.see(step, {50: 7.0, 60: 20.0}.get(step, 6 - step / 100 + 0.1 * (-1) ** step))
    assert capsys.readouterr().err == "warning: loss spike at step 50: 7, after a mean of 5.75\n"


def test_a_run_that_ends_far_worse_is_called_diverged_with_status_0(cli, text, tmp_path):
    said = cli("train", *flags("gpt", text, optim__lr=3, log__every=100), "--workdir", tmp_path / "bad").err
    assert "warning: the run diverged" in said
    assert "diverged" not in cli("train", *flags("gpt", text), "--workdir", tmp_path / "good").err
    found = {row["name"]: (row["state"], row["rank"]) for row in cli.json("report", tmp_path)["results"]}
    assert found == {"good": ("finished", 1), "bad": ("diverged", None)}
    assert metrics.has_diverged([{"train/loss": 6.6}, {"train/loss": 34.8}])
    assert not metrics.has_diverged([{"train/loss": 0.01}, {"train/loss": 0.2}])


@pytest.mark.slow
def test_callbacks_evaluations_and_layers_reach_the_metrics_and_the_report(cli, text, tmp_path):
    last_words = write_jsonl(tmp_path / "last.jsonl", [{"text": story.split(" at")[0]} for story in stories(20)])
    evaluations = [
        f"last-word:{last_words}",
        {"task": "perplexity", "data": str(text), "max_tokens": 99, "name": "ppl"},
    ]
    run = tmp_path / "run"
    keys = {"log__callbacks": f"{EXAMPLES}/samples_callback.py:Samples", "eval__tasks": json.dumps(evaluations)}
    cli("train", *flags("gpt", text, model__mlp__name="experts", log__layers=True, **keys), "--workdir", run)

    lines = results(run)
    assert [line["step"] for line in lines if "eval/ppl/perplexity" in line and "distinct_tokens" in line] == [6, 12]
    model = bertgpt.load(run)
    assert lines[-1]["weight_norm"] == pytest.approx(optax.tree.norm(model.params))
    assert (run / "sample-12.txt").read_text() == "The" + model.generate("The", 12)[0]["text"]
    for name, value in cli.json("eval", run, "--task=last-word", "--data", last_words)["metrics"].items():
        assert lines[-1][f"eval/last-word/{name}"] == pytest.approx(value)
    assert all(line["layers/expert_load_max/decoder.1"] >= 1 for line in lines)

    cli("report", run, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(
        name in page for name in ("Layers of run", "max_attention_logit", "expert_load_max", "train/balance_loss")
    )


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"log__callbacks": f"{OWN}:WithPenalty"}, "has none of the methods"),
        ({"log__callbacks": f"{OWN}:not_a_number"}, "the callback not_a_number: the metric words must be one number"),
        ({"log__to": "comet"}, "log.to must be one of wandb, mlflow"),
        ({"eval__tasks": "last-word"}, "eval.tasks lists TASK:FILE"),
        ({"eval__tasks": "last-word:missing.txt"}, "missing.txt: no such file"),
        ({"eval__tasks": '[{"task": "pairs", "data": "builtin", "limt": 1}]'}, "the nearest is limit"),
        ({"eval__tasks": "tag:builtin"}, "the flags of eval: this model has no task head"),
    ],
)
def test_refusals(cli, text, tmp_path, keys, message):
    assert message in cli.refusal("train", *flags("gpt", text, **keys), "--workdir", tmp_path)
    assert not metrics.read(tmp_path) and ("log__callbacks" in keys or not (tmp_path / "run.json").exists())
