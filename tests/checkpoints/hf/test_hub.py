"""Real checkpoints against `transformers`."""

import jax
import numpy as np
import pytest
from helpers import OptionalModule, batch_of, exhaustive, flags

import bertgpt

torch = OptionalModule("torch")
hf = OptionalModule("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.hub]

TEXTS = ["The capital of France is", "In 1969, two astronauts walked on the Moon. Afterwards, they"]
AWKWARD = [*TEXTS, "  Naïve café — 東京 🙂\n\ttabs and   spaces ", "don't re-use 3.14159; UPPER lower", ""]
TRANSLATE = ["translate English to German: The house is wonderful.", "summarize: " + TEXTS[1] + " flew home."]


def open_both(cli, name, auto, parameters=None):
    """Checks the token ids, the logits and the parameter count on the way."""
    ours, tokenizer = bertgpt.load(f"hf:{name}"), hf.AutoTokenizer.from_pretrained(name)
    theirs = getattr(hf, f"AutoModel{auto}").from_pretrained(name, dtype=torch.float32)
    prefix, suffix = ours.framing.prefix, ours.framing.suffix
    assert [[*prefix, *ours.tokenizer.encode(text), *suffix] for text in AWKWARD] == tokenizer(AWKWARD).input_ids
    assert cli.json("info", f"hf:{name}")["parameters"] == (parameters or theirs.num_parameters())

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"))
    if len(ours.arch.stacks) == 2:
        inputs["decoder_input_ids"] = torch.nn.functional.pad(
            inputs["input_ids"][:, :5], (1, 0), value=ours.framing.decoder_start
        )
    with torch.no_grad():
        output = theirs(**inputs)
    expected = torch.stack(output[:2], -1) if "start_logits" in output else output[0]
    batch = batch_of(ours, {key: value.numpy() for key, value in inputs.items()})
    gap = np.abs(jax.jit(ours.apply)(ours.params, batch) - expected.numpy())
    gap = (gap[batch.last.segments > 0] if gap.ndim == 3 else gap).max()
    print(f"parity {name}: {gap:.1e} on outputs up to {expected.abs().max():.0f}")
    assert gap < 5e-5 * expected.abs().max()
    return ours, theirs, tokenizer


def check_fills(ours, theirs, tokenizer):
    text = "The [MASK] of France is Paris, and it lies on the river [MASK]."
    inputs = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    with torch.no_grad():
        shares, ids = theirs(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1).topk(5)
    masks = ours.fill(text)[0]["masks"]
    assert [[choice["id"] for choice in mask] for mask in masks] == ids.tolist()
    np.testing.assert_allclose([[choice["probability"] for choice in mask] for mask in masks], shares, atol=1e-4)


@pytest.mark.parametrize(
    "name, auto, parameters, prompts",
    [
        exhaustive("openai-community/gpt2", "ForCausalLM", 124_439_808, TEXTS),
        exhaustive("HuggingFaceTB/SmolLM2-135M", "ForCausalLM", 134_515_008, TEXTS),
        ("google-t5/t5-small", "ForSeq2SeqLM", 60_506_624, [*TRANSLATE, "The <extra_id_0> walks in <extra_id_1> park"]),
        exhaustive("google/flan-t5-small", "ForSeq2SeqLM", 76_961_152, TRANSLATE),
        exhaustive(
            "facebook/bart-base", "ForSeq2SeqLM", 139_420_416, ["The chief says there is no <mask> in Syria", TEXTS[1]]
        ),
    ],
    ids=["gpt2", "SmolLM2", "t5", "flan-t5", "bart"],
)
def test_greedy_and_beam_outputs(cli, name, auto, parameters, prompts):
    ours, theirs, tokenizer = open_both(cli, name, auto, parameters)
    for beams in (1, 4):
        for prompt, result in zip(prompts, ours.generate(prompts, 16, beams=beams), strict=True):
            inputs = tokenizer(prompt, return_tensors="pt")
            written = theirs.generate(**inputs, max_new_tokens=16, num_beams=beams)[0]
            expected = written[1 if ours.arch.encoder_layers else inputs.input_ids.shape[1] :].tolist()
            text = tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            assert result == {"ids": expected, "text": text}
    if "bart" in name:
        check_fills(ours, theirs, tokenizer)


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("google-bert/bert-base-uncased", 110_106_428),  # With its pooler and next-sentence head.
        exhaustive("FacebookAI/roberta-base", 124_697_433),
        exhaustive("FacebookAI/xlm-roberta-base", None),
        exhaustive("answerdotai/ModernBERT-base", None),
    ],
)
def test_mask_fills(cli, name, parameters):
    ours, theirs, tokenizer = open_both(cli, name, "ForMaskedLM", parameters)
    check_fills(ours, theirs, tokenizer)
    spelt = ours.tokenizer.encode(" ".join(tokenizer.all_special_tokens))
    assert not set(spelt) & set(tokenizer.all_special_ids)


def test_embeddings_and_search(cli):
    ours, theirs, tokenizer = open_both(cli, "sentence-transformers/all-MiniLM-L6-v2", "")
    with torch.no_grad():
        layers = theirs(**tokenizer(TEXTS[0], return_tensors="pt"), output_hidden_states=True).hidden_states
    for pool, layer, expected in (
        ("mean", -1, layers[6][0].mean(0)),
        ("cls", 0, layers[0][0, 0]),
        ("last", 3, layers[3][0, -1]),
    ):
        np.testing.assert_allclose(ours.embed(TEXTS, pool, layer)[0]["vector"], expected, atol=1e-5)
    assert [hit["index"] for hit in ours.search("space travel", TEXTS)[0]["hits"]] == [1, 0]


@pytest.mark.parametrize(
    "name, auto, label",
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification", "NEGATIVE"),
        exhaustive("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering", "start"),
        exhaustive("dslim/bert-base-NER", "ForTokenClassification", "O"),
    ],
)
def test_fine_tuned_heads(cli, name, auto, label):
    assert open_both(cli, name, auto)[0].heads[0].labels[0] == label


@pytest.mark.parametrize(
    "recipe, name, limit",
    [exhaustive("t5", "google-t5/t5-small", 6), ("roberta", "sentence-transformers/all-MiniLM-L6-v2", 12)],
)
def test_pretraining_continues_from_a_checkpoint(cli, text, tmp_path, recipe, name, limit):
    options = flags(
        recipe, text, init=f"hf:{name}", steps=2, batch_size=2, optim__name="adamw", optim__lr=1e-4, eval__tokens=60
    )
    assert cli.json("train", *options, "--workdir", tmp_path / "run")["valid/loss"] < limit
    cli("export", tmp_path / "run", "--out", tmp_path / "out")
    assert (
        hf.AutoTokenizer.from_pretrained(tmp_path / "out")(AWKWARD).input_ids
        == hf.AutoTokenizer.from_pretrained(name)(AWKWARD).input_ids
    )


def test_a_tokenizer_gets_the_special_tokens_that_a_task_needs(cli, text):
    output = cli("batch", *flags("roberta", text, tokenizer__path="hf:openai-community/gpt2"))
    assert "Appended 1 special" in output.err and "[<mask>→ The]" in output.out
