"""The longest tests come first, so that the workers end together."""

import jax
import numpy as np
import pytest
from helpers import PAIRED, RECIPES, exhaustive

import bertgpt
from bertgpt.config import resolve, to_flat
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.loaders import text as batches
from bertgpt.training.job import Job

pytestmark = pytest.mark.real_data


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", PAIRED)
def test_encoder_decoders_read_their_input(real_data, tmp_path, recipe):
    config = bertgpt.get_config(recipe)
    config.data.train, config.eval.tokens, config.steps = [real_data / "books"], 20_000, 800
    model, job = bertgpt.train(config, tmp_path / "run"), Job(resolve(to_flat(config)))
    batch = batches.ValidationLoader(job.data.streams.valid["books"], job.task, job.data.layout, 10**5, 256).at(0).batch
    target = batch.targets["tokens"]

    def loss(encoder):
        log_p = jax.nn.log_softmax(jax.jit(model.apply)(model.params, batch._replace(encoder=encoder)))
        return -np.average(np.take_along_axis(log_p, target.labels[..., None], 2)[..., 0], weights=target.weights)

    own, swapped = loss(batch.encoder), loss(jax.tree.map(lambda rows: np.roll(rows, 1, 0), batch.encoder))
    print(f"measured {recipe}: {own:.3f}, and {swapped:.3f} with inputs swapped")
    assert swapped > own + 0.3


@pytest.mark.parametrize(
    "recipe, limit", [("modern_gpt", 3.15), exhaustive("modern_bert", 3.3), exhaustive("gpt", 3.45)]
)
def test_validation_loss_on_tinystories(cli, real_data, tmp_path, recipe, limit):
    options = [f"--config.data.train={real_data / 'tinystories'}", "--config.steps=800"]
    loss = cli.json("train", "--config", recipe, *options, "--workdir", tmp_path / "run")["valid/loss"]
    print(f"measured {recipe}: {loss:.3f}")
    assert loss <= limit


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES + PAIRED)
def test_every_recipe_trains_on_books_and_wikipedia(cli, real_data, tmp_path, recipe):
    options = [f"--config.data.train={real_data / 'books'},{real_data / 'wikipedia'}", "--config.steps=40"]
    options += ["--config.eval.tokens=2e4", "--config.optim.warmup=10"]
    line = cli.json("train", "--config", recipe, *options, "--workdir", tmp_path / "run")
    assert max(line["valid/loss/books"], line["valid/loss/wikipedia"]) < 7  # It starts at ln(2048) = 7.6.


def test_the_exported_tokenizer_gives_the_same_ids_on_real_text(real_data):
    config = bertgpt.get_config("gpt")
    config.data.train = [real_data / "books", real_data / "wikipedia"]
    ours = Job(resolve(to_flat(config))).data.tokenizer
    texts = next((real_data / "wikipedia").iterdir()).read_text().splitlines()[:3000]
    texts += [(real_data / "books/Jekyll.txt").read_text()]
    for mine, theirs in zip(ours.encode_all(texts), HuggingFace(ours.as_json(), {}).encode_all(texts), strict=True):
        np.testing.assert_array_equal(mine, theirs)
