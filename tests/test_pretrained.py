import itertools

import jax
import numpy as np
import pytest
from helpers import logits, make_job, random_model, rows

import bertgpt
from bertgpt.data.packing import pad_rows
from bertgpt.inference.decoding.sampling import Sampling, sample

PROMPTS = ["The", "", "The owl hoots at bokane. The dog barks at zu", "The frog"]


def untrained(recipe, tokenizer, **fields):
    module, params = random_model(recipe, **{"vocab_size": tokenizer.vocab_size, **fields})
    return bertgpt.Model(module.arch, params, tokenizer, module.heads, make_job(recipe, "").task.framing(tokenizer))


@pytest.mark.parametrize(
    "recipe, fields",
    [("gpt", {"windows": [0, 4]}), ("gpt", {"norm_position": "post"}), ("modern_gpt", {"kv_heads": 2})],
)
def test_the_cache_and_the_batch_change_no_greedy_token(tokenizer, recipe, fields):
    model = untrained(recipe, tokenizer, embedding_std=1, tied=False, **fields)
    for prompt, result in zip(PROMPTS, model.generate(PROMPTS, 8), strict=True):
        ids = [tokenizer.special.start, *tokenizer.encode(prompt), *result["ids"]]
        whole = logits(model.module, model.params, rows(model, np.resize(ids, 32)))[0]
        assert whole[len(ids) - len(result["ids"]) - 1 : len(ids) - 1].argmax(-1).tolist() == result["ids"]


def test_a_sample_depends_on_its_prompt_and_seed_alone(tokenizer):
    model = untrained("gpt", tokenizer, vocab_size=600)
    together = model.generate([*PROMPTS, "The"], 8, temperature=1.0)
    assert model.generate("The frog", 8, temperature=1.0) == [together[3]]
    assert together[0] != together[4]
    assert model.generate("The frog", 8, temperature=1.0, seed=1) != [together[3]]
    assert model.generate("The frog", 8, top_k=1) == model.generate("The frog", 8, temperature=0, top_p=0.9)


@pytest.mark.parametrize(
    "sampling, expected",
    [
        (Sampling(1, 99, 1), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5, 99, 1), np.array([1, 16, 4, 9]) / 30),
        (Sampling(1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1, 99, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(1, 2, 0.5), [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(sampling, expected):
    drawn = sample(np.log([[0.1, 0.4, 0.2, 0.3]] * 10_000), jax.random.split(jax.random.key(0), 10_000), sampling)
    found = np.bincount(drawn, minlength=4) / 10_000
    np.testing.assert_allclose(found, expected, atol=0.015)
    assert ((found == 0) == (np.array(expected) == 0)).all()


def test_generation_stops_at_the_end_token_or_the_context(trained):
    model = bertgpt.load(trained("modern_gpt"))
    assert model.generate("The lion", 3)[0]["text"].startswith(" roars")
    end, found = model.tokenizer.special.end, model.generate([""] * 32, 100, temperature=1.0)
    assert {result["ids"][-1] == end for result in found} == {True, False}
    for result in found:
        assert end not in result["ids"][:-1] and "</s>" not in result["text"]
        assert result["ids"][-1] == end or len(result["ids"]) == 32
    assert model.generate("The", 0) == [{"text": "", "ids": []}]
    with pytest.raises(bertgpt.UserError, match=r"takes \d+ tokens, and the model's context is 32"):
        model.generate("The cat " * 40)


def test_a_decoder_scores_each_token_given_those_before(tokenizer):
    model = untrained("gpt", tokenizer)
    for prompt, result in zip(PROMPTS, model.score(PROMPTS), strict=True):
        ids = tokenizer.encode(prompt)
        whole = logits(model.module, model.params, rows(model, np.resize([tokenizer.special.start, *ids], 32)))
        expected = np.asarray(jax.nn.log_softmax(whole))[0, range(len(ids)), ids].sum()
        assert result == {"log_probability": pytest.approx(expected, abs=1e-4), "tokens": len(ids)}


def test_an_encoder_scores_each_token_as_it_would_fill_it(trained):
    model = bertgpt.load(trained("modern_bert"))
    fills = model.fill(["The [MASK] barks at", "The dog [MASK] at", "[MASK] dog barks at", "The dog barks [MASK]"], 440)
    words = [" dog", " barks", "The", " at"]
    chances = [
        next(c["probability"] for c in fill["masks"][0] if c["token"] == word)
        for fill, word in zip(fills, words, strict=True)
    ]
    assert model.score(["", "The dog barks at"]) == [
        {"log_probability": 0, "tokens": 0},
        {"log_probability": pytest.approx(np.log(chances).sum(), abs=1e-3), "tokens": 4},
    ]


def test_fills_use_both_sides(trained):
    model = bertgpt.load(trained("modern_bert"))
    ((left, right),) = [r["masks"] for r in model.fill("The [MASK] croaks at bodega. The owl [MASK] at lu", top=2)]
    assert (left[0]["token"], right[0]["token"], len(left)) == (" frog", " hoots", 2)


def test_apply_is_pure(trained):
    model = bertgpt.load(f"{trained('modern_gpt')}@200")
    grads = jax.jit(jax.grad(lambda params: model.apply(params, rows(model, [5, 6, 7]))[0, -1, 9]))(model.params)
    assert model.step == 200 and all(leaf.any() for leaf in jax.tree.leaves(grads))


@pytest.mark.slow
def test_an_encoder_decoder_writes_the_same_with_its_caches_and_in_a_batch(tokenizer):
    model = untrained("t5:tiny-v1.1", tokenizer)
    for prompt, result in zip(PROMPTS, model.generate(PROMPTS, 8), strict=True):
        source = [*tokenizer.encode(prompt), tokenizer.special.end]
        target = np.resize([model.framing.decoder_start, *result["ids"]], (1, 8))
        batch = bertgpt.Batch(pad_rows([source], 0), bertgpt.Tokens(target, np.arange(8)[None]))
        assert logits(model.module, model.params, batch)[0].argmax(-1).tolist()[: len(result["ids"])] == result["ids"]
    assert model.generate("The [MASK] at [MASK]", 8) == model.generate("The<extra_id_0> at <extra_id_1>", 8)


@pytest.mark.slow
def test_wide_beams_find_the_likeliest_text(tokenizer):
    model, V = untrained("gpt", tokenizer), tokenizer.vocab_size
    prompt = [tokenizer.special.start, *tokenizer.encode("The")]
    log_p = jax.nn.log_softmax(logits(model.module, model.params, rows(model, [[*prompt, n] for n in range(V)])))
    totals = np.array(log_p[0, -2][:, None] + log_p[:, -1])
    totals[tokenizer.special.end] = -np.inf
    found = model.generate("The", 2, beams=V, min_new_tokens=1, length_penalty=0)
    assert found[0]["ids"] == list(np.unravel_index(totals.argmax(), totals.shape))
    assert model.generate(PROMPTS, 6, beams=3)[3:] == model.generate(PROMPTS[3], 6, beams=3)


def test_no_ngram_repeats(trained):
    model = bertgpt.load(trained("modern_gpt"))

    def repeats(**options):
        ids = (
            model.tokenizer.encode("The cat purrs at")
            + model.generate("The cat purrs at", 24, min_new_tokens=24, **options)[0]["ids"]
        )
        return len(ids) - 1 - len(set(itertools.pairwise(ids)))

    assert repeats() > 0 == repeats(no_repeat_ngram=2)


def test_stop_strings_end_the_text_even_inside_a_token(trained):
    model, pieces = bertgpt.load(trained("modern_gpt")), []
    cow, owl = model.generate(["The cow", "The owl"], 20, stop=["s a", "oots"])
    assert (cow["text"], len(cow["ids"]), owl["text"], len(owl["ids"])) == (" moo", 2, " h", 1)
    assert model.generate("The cow", 20, stop="s a", stream=pieces.append) == [cow] and "".join(pieces) == " moo"


def test_streaming_never_splits_a_character_or_loses_a_space(tokenizer, monkeypatch):
    model, text, pieces = untrained("gpt", tokenizer), " The 東京 é🙂 cat", []
    script = np.array([*tokenizer.encode(text), tokenizer.special.end])
    monkeypatch.setattr(
        "bertgpt.inference.decoding.rules.apply",
        lambda scores, _, __, count, *___: jax.nn.one_hot(script, 440)[count, None],
    )
    result = model.generate("a", 30, stream=pieces.append, min_new_tokens=7)  # A setting that no other test compiles.
    assert result[0]["text"] == "".join(pieces) == text and {"東", "京", "🙂"} <= set(pieces)


def test_embeddings_pool_a_layer_and_ignore_padding(tokenizer, capsys):
    model = untrained("modern_gpt", tokenizer)
    ids = [tokenizer.special.start, *tokenizer.encode(PROMPTS[3])]
    last = model.module.apply({"params": model.params}, rows(model, ids))[0]
    cases = {("mean", -1): last.mean(0), ("cls", 2): last[0], ("last", 0): model.params["embedding"][ids[-1]]}
    for (pool, layer), expected in cases.items():
        np.testing.assert_allclose(model.embed(PROMPTS, pool, layer)[3]["vector"], expected, atol=1e-5)
    hits = model.search(PROMPTS[2], [*PROMPTS, "The cat " * 40], top=2)[0]["hits"]
    assert hits[0] == {"index": 2, "text": PROMPTS[2], "score": pytest.approx(1)} and hits[1]["score"] < 0.999
    assert "1 of 5 texts were cut" in capsys.readouterr().err
