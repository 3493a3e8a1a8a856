import jax
import numpy as np
import pytest
from helpers import make_job

from bertgpt.training.setup import make_trainer


def test_accumulation_with_unequal_targets_gives_the_whole_gradient(text):
    jobs = [make_job("bert", text, accumulate=count, model__dropout=0.1) for count in (1, 4)]
    batch, keys = jobs[0].data.loader.at(0).batch, jax.random.split(jax.random.key(0), 8)
    batch.targets["tokens"].weights[::4] = 0  # All of the first micro-batch.
    batch.targets["tokens"].weights[1, 1:] = 0
    trainers = [make_trainer(job) for job in jobs]
    states = [trainer.new_state(0) for trainer in trainers]
    with trainers[0].tracing():
        whole, split = (jax.jit(trainer.gradients)(states[0].params, batch, keys) for trainer in trainers)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), whole, split)


@pytest.mark.parametrize("recipe", ["bert", "modern_gpt"])
def test_a_batch_of_only_padding_gives_no_nan_and_its_buffers_are_donated(text, recipe):
    job = make_job(recipe, text)
    rows = np.arange(8)
    empty = job.data.loader.rows(rows * 0, rows + job.data.loader.counts[0], rows, rows)
    assert empty.tokens == 0 and not empty.batch.last.segments.any()
    trainer = make_trainer(job)
    old = trainer.new_state(0)
    state, result = trainer.step(old, empty.batch, np.uint32(0), np.uint32(0), np.float32(0.01))
    assert result.grad_norm == 0 and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old.params))


def test_dropout_is_new_at_each_step_and_seed(text):
    job = make_job("gpt", text, model__dropout=0.3)
    trainer, batch = make_trainer(job), job.data.loader.at(0).batch
    state, losses = trainer.new_state(0), []
    for seed, step in ((0, 0), (0, 0), (0, 1), (1, 0)):
        state, result = trainer.step(state, batch, np.uint32(seed), np.uint32(step), np.float32(0))
        losses.append(float(result.losses["tokens"]))
    assert losses[0] == losses[1] and len(set(losses)) == 3


def test_scanned_layers_make_a_program_that_does_not_grow_with_depth(text):
    def lines(layers):
        job = make_job("gpt", text, model__decoder_layers=layers, model__windows="0,8")
        trainer = make_trainer(job)
        return trainer.step.lower(trainer.abstract_state, job.data.loader.at(0).batch, 0, 0, 0.0).as_text().count("\n")

    assert lines(6) == lines(48)
