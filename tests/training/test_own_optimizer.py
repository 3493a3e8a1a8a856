"""Optax's optimizers and a user's, schedules, groups, the average of the weights, and skipped spikes."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from helpers import EXAMPLES, OWN, flags, make_job, random_model, results, slow

import bertgpt
from bertgpt.model import roles
from bertgpt.model.stacking import unstack
from bertgpt.training import optimizer, spikes
from bertgpt.training.schedule import learning_rate
from bertgpt.training.setup import make_trainer


def after_steps(text, count, **keys):
    """The parameters of a small model before and after some steps at a rate of 0.01, with sin(params) as gradients."""
    optim = make_job("gpt", text, **{"optim__clip": 0, "optim__weight_decay": 0, **keys}).settings.optim
    _, first = random_model("gpt", decoder_layers=2, tied=False)
    params = first
    state = optimizer.init(optim, params, roles.of(params))
    update = jax.jit(optimizer.update, static_argnums=0)
    for _ in range(count):
        params, state, _ = update(optim, params, state, jax.tree.map(np.sin, params), 0.01)
    return first, params


@pytest.mark.parametrize(
    "keys, reference",
    [
        ({"optim__name": "optax:lamb", "optim__args__b1": "0.5"}, optax.lamb(0.01, b1=0.5)),
        (
            {"optim__name": "optax:lion", "optim__weight_decay": 2},
            optax.lion(0.01, weight_decay=2, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
        ),
        (
            {"optim__name": f"{EXAMPLES}/lion.py:lion", "optim__args__dtype": "float32"},
            optax.lion(0.01, weight_decay=0),
        ),
        ({"optim__name": "optax:scale_by_rms"}, optax.rmsprop(0.01)),
    ],
    ids=["lamb", "lion", "example", "direction"],
)
def test_an_optimizer_acts_as_it_would_on_separate_layers(text, keys, reference):
    first, found = after_steps(text, 2, **keys)
    expected = unstack(first)
    state = reference.init(expected)
    for _ in range(2):
        updates, state = jax.jit(reference.update)(jax.tree.map(np.sin, expected), state, expected)
        expected = jax.tree.map(np.add, expected, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), unstack(found), expected)


@pytest.mark.parametrize("name", ["adamw", "optax:adam"])
def test_groups_scale_the_rate_and_set_the_decay(text, name):
    keys = {"embedding__lr_scale": 0, "head__lr_scale": 3, "vectors__weight_decay": 10}
    keys |= {"matrices__lr_scale": 2, "mine__match": "mlp/*/kernel", "mine__lr_scale": 0.25}
    first, last = after_steps(text, 1, optim__name=name, **{f"optim__groups__{key}": v for key, v in keys.items()})
    first = flatten_dict(first, sep="/")
    moves = {path: (first[path] - param) / 0.01 for path, param in flatten_dict(last, sep="/").items()}
    rates = {"embedding": 0, "decoder/positions": 0, "output/table": 3}
    rates |= {"decoder/layers/self/out/kernel": 2, "decoder/layers/mlp/up/kernel": 0.5}
    assert {path: np.median(np.abs(moves[path])) for path in rates} == pytest.approx(rates, abs=1e-3)
    scale = "decoder/final_norm/scale"
    np.testing.assert_allclose(moves[scale], 1 + 10 * first[scale], atol=1e-3)


def test_an_optimizer_may_ask_for_the_roles(text):
    first, last = after_steps(text, 1, optim__name=f"{OWN}:by_role")
    moved = flatten_dict(jax.tree.map(lambda a, b: bool(np.any(a != b)), first, last))
    assert all(has_moved == ("layers" in path and path[-1] == "kernel") for path, has_moved in moved.items())


def test_a_schedule_of_ones_own_follows_the_warmup(text):
    optim = make_job("gpt", text, optim__schedule=f"{OWN}:halves", optim__lr=2, optim__warmup=4).settings.optim
    assert learning_rate(optim, 20, np.array([0, 3, 9, 10])).tolist() == [0.5, 2, 2, 0.5]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"optim__name": "optax:lyon"}, "the nearest is lion"),
        ({"optim__name": "optax:lion", "optim__args__beta": 1}, "unknown config key optim.args.beta for optim.name"),
        ({"optim__name": "optax:lbfgs"}, "optax:lbfgs cannot be used"),
        ({"optim__name": "optax:huber_loss"}, "optim.args.predictions has no default"),
        ({"optim__name": f"{OWN}:climbs"}, "would climb the gradient"),
        ({"optim__args__b1": 0.5}, "unknown config key optim.args.b1"),
        ({"optim__groups__mine__lr_scale": 2}, "optim.groups.mine.match is not set"),
        ({"optim__groups__mine__match": "rooter"}, "matches no trained parameter"),
        ({"optim__groups__a__match": "mlp", "optim__groups__b__match": "up"}, "is in both optim.groups a and b"),
        ({"optim__schedule": "cosin"}, "optim.schedule must be one of"),
    ],
)
def test_refusals(cli, text, tmp_path, keys, message):
    assert message in cli.refusal("train", *flags("gpt", text, **keys), "--workdir", tmp_path)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    "name", [slow(f"{OWN}:odd_state"), f"{EXAMPLES}/lion.py:lion", slow("optax:sgd")], ids=["odd", "bfloat16", "none"]
)
def test_state_of_any_dtype_and_rank_is_resumed(cli, text, tmp_path, name):
    options = flags("gpt", text, optim__name=name, model__decoder_layers=1, optim__ema=0.5, optim__skip_spikes=True)
    cli("train", *options, "--workdir", tmp_path)
    unbroken = results(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/12")
    assert "Resuming from step 10" in cli("train", *options, "--workdir", tmp_path).err
    assert results(tmp_path) == unbroken and unbroken[-1]["valid/ema_loss"] != unbroken[-1]["valid/loss"]


@pytest.mark.slow
def test_the_average_has_no_share_of_the_first_weights_and_loads_by_name(cli, text, tmp_path, trained):
    options = flags("gpt", text, optim__ema=0.5, steps=3, checkpoint__every=1, checkpoint__keep=3)
    cli("train", *options, "--workdir", tmp_path)
    first, second, third = (bertgpt.load(f"{tmp_path}@{step}").params["embedding"] for step in (1, 2, 3))
    np.testing.assert_allclose(
        bertgpt.load(f"{tmp_path}@ema").params["embedding"], (first + 2 * second + 4 * third) / 7, atol=1e-6
    )
    np.testing.assert_allclose(bertgpt.load(f"{tmp_path}@1@ema").params["embedding"], first, atol=1e-6)
    assert "kept no average" in cli.refusal("score", f"{trained('gpt')}@ema", "The")


def test_a_spike_is_6_deviations_above_the_last_128_steps_once_there_are_64():
    detect = jax.jit(spikes.detect)
    history = spikes.new_history()
    for step in range(300):
        level = 100 if step < 100 else 5  # The early level must leave the window.
        if step in (63, 64):
            assert detect(history, 1e3, 1.0)[0] == (step == 64)
        _, history = detect(history, level + (-1.0) ** step, 1 + 0.1 * (-1.0) ** step)
    assert [bool(detect(history, *new)[0]) for new in ((10.9, 1.5), (11.1, 1.0), (5.0, 1.7))] == [False, True, True]


def test_a_skipped_step_changes_nothing_but_the_history(text):
    job = make_job("gpt", text, optim__skip_spikes=True, model__decoder_layers=1)
    trainer = make_trainer(job)
    for level, is_skipped in ((1.0, True), (1e3, False)):
        state = trainer.new_state(0)._replace(spikes={"values": jnp.full((128, 2), level), "count": jnp.int32(64)})
        before = jax.device_get(jax.tree.map(jnp.copy, state[:2]))
        state, result = trainer.step(state, job.data.loader.at(0).batch, np.uint32(0), np.uint32(0), np.float32(1))
        assert result.metrics["train/skipped"] == is_skipped and state.spikes["count"] == 65
        assert jax.tree.all(jax.tree.map(np.array_equal, before, state[:2])) == is_skipped
