"""Token shift, bigram and value embeddings, and the embedding shortcut."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import OWN, logits, random_model, rows, slow

import bertgpt
from bertgpt.batch import Batch, Tokens
from bertgpt.model import cost
from bertgpt.model.arch import Compute

OPTIONS = {"token_shift": 3, "bigram_embeddings": 2, "value_embeddings": True, "embedding_shortcut": True}
IDS = np.arange(3, 15)


def moved(model, params, place):
    before, after = (logits(model, params, rows(model, ids))[0] for ids in (IDS, IDS + 20 * (place + 3 == IDS)))
    return np.flatnonzero(np.abs(before - after).max(-1) > 1e-6).tolist()


@pytest.mark.parametrize("option, reach", [({"token_shift": 3}, 4), ({"bigram_embeddings": 2}, 1)])
def test_without_attention_a_token_reaches_only_the_next_few(option, reach):
    model, params = random_model("modern_gpt", decoder_layers=1, windows=[1], **option)
    assert moved(model, params, 2) == list(range(2, 3 + reach))


def test_a_packed_document_gives_the_logits_it_gives_alone_scanned_or_unrolled():
    model, params = random_model("speedrun")
    packed = rows(model, IDS, [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 0, 0], [1] * 4 + [2] * 6 + [0] * 2)
    alone = logits(model.clone(compute=Compute(unroll=True)), params, rows(model, IDS[4:10]))
    np.testing.assert_allclose(logits(model, params, packed)[:, 4:10], alone, atol=2e-5)


@pytest.mark.parametrize("recipe", ["modern_bert", slow("t5")])
def test_in_other_families_every_parameter_matters_and_none_costs_a_matmul(recipe):
    model, params = random_model(recipe, **OPTIONS)
    tokens = Tokens(IDS[None], IDS[None] - 3)
    batch = Batch(**dict.fromkeys(model.arch.stacks, tokens))
    grads = jax.jit(jax.grad(lambda params: (logits(model, params, batch) ** 2).sum()))(params)
    assert [path for path, grad in jax.tree.leaves_with_path(grads) if not np.any(grad)] == []
    assert cost.flops_per_token(model, 32, 1) == cost.flops_per_token(random_model(recipe)[0], 32, 1)


def test_generation_from_padded_prompts_follows_the_whole_forward_pass(tokenizer):
    module, params = random_model("speedrun", vocab_size=tokenizer.vocab_size)
    model = bertgpt.Model(module.arch, params, tokenizer)
    prompts = ["The", "The cat purrs at"]
    for prompt, result in zip(prompts, model.generate(prompts, 6), strict=True):
        ids = tokenizer.encode(prompt) + result["ids"]
        likeliest = logits(module, params, rows(module, np.pad(ids, (0, 24 - len(ids)))))[0].argmax(-1)
        assert likeliest[len(ids) - 7 : len(ids) - 1].tolist() == result["ids"]


@pytest.mark.slow
def test_beams_carry_the_earlier_tokens_with_them(tokenizer):
    module, params = random_model("speedrun", vocab_size=tokenizer.vocab_size)
    uncached, _ = random_model("speedrun", vocab_size=tokenizer.vocab_size, attention__name=f"{OWN}:Uncached")
    model = bertgpt.Model(module.arch, params, tokenizer)
    other = dataclasses.replace(model, arch=uncached.arch)
    prompts = ["The owl", "The cat purrs at"]
    assert other.generate(prompts, 5, beams=3) == model.generate(prompts, 5, beams=3)


@pytest.mark.parametrize("option", OPTIONS)
def test_an_export_for_transformers_is_refused_by_name(tokenizer, tmp_path, option):
    module, params = random_model("modern_gpt:d2", vocab_size=tokenizer.vocab_size, **{option: OPTIONS[option]})
    with pytest.raises(bertgpt.UserError, match=rf"cannot have model\.{option}="):
        bertgpt.Model(module.arch, params, tokenizer).save(tmp_path / "out", "hf")


PLAIN_BLOCK = """
import flax.linen as nn

class Plain(nn.Module):
    @nn.compact
    def __call__(self, x, context):
        return x + nn.Dense(x.shape[-1])(x)
"""


def test_a_block_that_misses_an_option_is_warned_of(tmp_path, capsys):
    random_model("modern_gpt", **OPTIONS)
    assert "no effect" not in capsys.readouterr().err
    (tmp_path / "plain.py").write_text(PLAIN_BLOCK)
    random_model("modern_gpt", block__name=f"{tmp_path}/plain.py:Plain", **OPTIONS)
    warnings = capsys.readouterr().err
    assert "model.token_shift has no effect" in warnings and "model.value_embeddings has no effect" in warnings
