"""Prefix LMs, shared stacks, ELECTRA's generator, and heads that read chosen layers."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import CONVOLUTION, flags, labelled, logits, losses, make_job, random_model, rows, write_jsonl

import bertgpt
from bertgpt.batch import Batch
from bertgpt.model import cost, sharing
from bertgpt.model.transformer import Transformer

IDS = np.arange(10, 22)[None]


@pytest.mark.parametrize("positions", ["rotary", "buckets"])
def test_a_prefix_is_read_both_ways_and_the_rest_is_causal(positions):
    model, params = random_model("modern_gpt", bidirectional="prefix", positions=positions)

    def changed_by(position):
        def run(ids):
            tokens = rows(model, ids).decoder.with_prefix(np.arange(12)[None] < 5)
            return logits(model, params, Batch(decoder=tokens))[0]

        other = IDS.copy()
        other[0, position] = 40
        return np.flatnonzero(np.abs(run(other) - run(IDS)).max(-1) > 1e-5).tolist()

    assert changed_by(4) == list(range(12)) and changed_by(5) == list(range(5, 12))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"model__attention__name": CONVOLUTION, "model__attention__layers": "0,1"}])
def test_a_prefix_lm_generates_and_scores_as_it_was_trained(cli, text, tmp_path, keys):
    keys |= {"task__name": "prefix", "task__decoder_only": True, "model__bidirectional": "prefix"}
    cli("train", *flags("modern_gpt", text, steps=40, **keys), "--workdir", tmp_path)
    model = bertgpt.load(tmp_path, code=[CONVOLUTION.partition(":")[0]] if len(keys) > 3 else [])
    prompts = ["The cat purrs at", "The"]
    for prompt, written in zip(prompts, model.generate(prompts, 4), strict=True):
        ids = [*model.tokenizer.encode(prompt), *model.framing.suffix]
        tokens = rows(model.module, ids + written["ids"]).decoder
        tokens = tokens.with_prefix(tokens.positions < len(ids))
        expected = logits(model.module, model.params, Batch(decoder=tokens))[0, len(ids) - 1 : -1]
        assert written["ids"] == expected.argmax(-1).tolist()

        case = bertgpt.inference.scoring.continuation(ids + written["ids"], len(ids))
        (log_p,), _ = model.judge.totals([[case]])
        assert log_p == pytest.approx(float(jax.nn.log_softmax(expected).max(-1).sum()), abs=1e-4)


def test_shared_stacks_are_a_model_whose_decoder_has_the_encoders_layers():
    shared, params = random_model("t5", share_stacks=True)
    separate = Transformer(dataclasses.replace(shared.arch, share_stacks=False))
    assert params["decoder"]["layers"].keys() == {"cross", "cross_norm"}
    assert cost.parameters(shared)["mlp"] * 2 == cost.parameters(separate)["mlp"]

    tokens = rows(shared, IDS).decoder
    batch = Batch(tokens, tokens)
    copied = params | {"decoder": sharing.with_shared(params["decoder"], params["encoder"])}
    gradient = jax.grad(lambda params: logits(shared, params, batch).std())(params)
    by_stack = jax.grad(lambda params: logits(separate, params, batch).std())(copied)
    both = [by_stack[stack]["layers"]["mlp"]["up"]["kernel"] for stack in ("encoder", "decoder")]
    np.testing.assert_allclose(gradient["encoder"]["layers"]["mlp"]["up"]["kernel"], sum(both), atol=1e-6)


def test_the_generators_flops_are_counted(text):
    job = make_job("electra", text, model__width=128, seq_len=64)
    width, narrow, vocab, layers, masked = 128, 32, 440, 2, 9 / 64

    def stack(width):
        return layers * (12 * width**2 + 2 * 64 * width)

    generator = stack(narrow) + width * narrow + masked * (narrow * width + vocab * width)
    assert job.model.flops_per_token == pytest.approx(6 * (stack(width) + width**2 + generator))


@pytest.mark.parametrize("concatenate", [False, True])
def test_heads_can_read_chosen_layers(concatenate):
    model, params = random_model("bert")
    tokens = rows(model, IDS).encoder
    layers = jax.nn.standardize(model.bind({"params": params}).run("encoder", tokens, all_layers=True))
    arch = dataclasses.replace(model.arch, feature_layers=(0, -1), concatenate_features=concatenate)
    found = Transformer(arch).bind({"params": params})(Batch(tokens))
    expected = np.concatenate([layers[0], layers[2]], -1) if concatenate else (layers[0] + layers[2]) / 2
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe, keys",
    [("electra", {"log__layers": True}), ("gpt_bert", {}), ("ul2", {"model__share_stacks": True, "unroll": False})],
)
def test_the_recipes_accumulate_and_fine_tune(cli, text, tmp_path, recipe, keys):
    for name, accumulate in (("run", 1), ("accumulated", 2)):
        cli("train", *flags(recipe, text, steps=6, accumulate=accumulate, **keys), "--workdir", tmp_path / name)
    np.testing.assert_allclose(losses(tmp_path / "accumulated"), losses(tmp_path / "run"), rtol=2e-4)

    data = write_jsonl(tmp_path / "a.jsonl", ({"text": x["text"][:20], "label": x["animal"]} for x in labelled(80)))
    options = (
        "--task=classify",
        f"--train={data}",
        "--config.steps=60",
        "--config.optim.lr=3e-3",
        "--config.eval.every=60",
    )
    assert (
        cli.json("finetune", tmp_path / "run", *options, "--workdir", tmp_path / "tuned")["metrics"]["accuracy"] > 0.7
    )
    assert "generator" not in bertgpt.load(tmp_path / "tuned").params


@pytest.mark.slow
def test_gpt_bert_fills_a_gap_from_the_right_and_generates(cli, text, tmp_path):
    keys = {
        "steps": 700,
        "batch_size": 16,
        "model__width": 64,
        "eval__every": 700,
        "checkpoint__every": 700,
        "log__every": 700,
    }
    cli("train", *flags("gpt_bert", text, task__max_span=1, **keys), "--workdir", tmp_path)
    model = bertgpt.load(tmp_path)
    filled = model.fill(["The [MASK] barks at bodega.", "The [MASK] hoots at bodega."])
    assert [row["masks"][0][0]["token"] for row in filled] == [" dog", " owl"]
    assert model.generate("The cat", 3)[0]["text"].startswith(" purrs")
