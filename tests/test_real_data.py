import pytest
from helpers import RECIPES

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize("recipe, limit", [("modern_gpt", 3.15), ("modern_bert", 3.3), ("gpt", 3.45)])
def test_validation_loss_on_tinystories(cli, real_data, tmp_path, recipe, limit):
    options = [f"--config.data.train={real_data / 'tinystories'}", "--config.steps=800"]
    assert cli.json("train", "--config", recipe, *options, "--workdir", tmp_path / "run")["valid/loss"] <= limit


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_on_books_and_wikipedia(cli, real_data, tmp_path, recipe):
    options = [f"--config.data.train={real_data / 'books'},{real_data / 'wikipedia'}", "--config.steps=40"]
    options += ["--config.eval.tokens=2e4", "--config.optim.warmup=10"]
    line = cli.json("train", "--config", recipe, *options, "--workdir", tmp_path / "run")
    assert max(line["valid/loss/books"], line["valid/loss/wikipedia"]) < 7  # It starts at ln(2048) = 7.6.
