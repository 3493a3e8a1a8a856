"""Tiny random models against `transformers`, in both directions."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import OptionalModule, batch_of, exhaustive, flags, make_job, rows, sample, stories

import bertgpt
from bertgpt.checkpoints.hf import tensors, vocabulary
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES

torch = OptionalModule("torch")
hf = OptionalModule("transformers")
pytestmark = pytest.mark.torch

BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
BERT |= {"max_position_embeddings": 64}
LLAMA = BERT | {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
T5 = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
BART = {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in (("layers", 2), ("ffn_dim", 48), ("attention_heads", 4))
}
MASKED, CAUSAL, SEQ2SEQ = "MaskedLM", "CausalLM", "Seq2SeqLM"
CASES = {
    "bert": (MASKED, BERT),
    "roberta": (MASKED, BERT),
    "xlm-roberta": (MASKED, BERT),
    "distilbert": (MASKED, {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "modernbert": (MASKED, BERT | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}),
    "gpt2": (CAUSAL, {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": (CAUSAL, LLAMA),
    "qwen3": (CAUSAL, LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": (CAUSAL, LLAMA | EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe with dense layers": (
        CAUSAL,
        LLAMA | EXPERTS | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "t5": (SEQ2SEQ, T5),
    "t5 v1.1": (
        SEQ2SEQ,
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
    ),
    "bart": (SEQ2SEQ, BART | {"d_model": 32, "scale_embedding": True}),
}


def make(case, folder, head=None, std=0.15, **options):
    """Saves a model in which every parameter is random."""
    auto, fields = CASES[case]
    ids = {"vocab_size": 440, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(case.split()[0], **ids | fields | options)
    torch.manual_seed(0)
    model = getattr(hf, f"AutoModelFor{head or auto}").from_config(config).eval()
    if case == "t5 v1.1" and not head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            is_scale = tensor.ndim == 1 and name.endswith("weight")
            tensor.normal_(float(is_scale), std if tensor.ndim == 2 else 0.15)
    model.save_pretrained(folder)
    return model


def inputs_for(model):
    """Three rows of different lengths, each closed by the end token."""
    draw, lengths = np.random.default_rng(0), np.array([[24], [17], [5]])
    mask = np.arange(24) < lengths
    ids = np.where(np.arange(24) == lengths - 1, 2, np.where(mask, draw.integers(4, 440, mask.shape), 1))
    inputs = {"input_ids": ids, "attention_mask": mask.astype(int)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = draw.integers(2, size=mask.shape)
    if model.config.is_encoder_decoder and hasattr(model, "lm_head"):
        inputs["decoder_input_ids"] = draw.integers(4, 440, (3, 21))
    return inputs


def their_logits(model, inputs):
    output = model(**{name: torch.tensor(value) for name, value in inputs.items()})
    return torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output.logits


def difference(ours, theirs, inputs):
    """The largest, outside padding."""
    expected, mine = their_logits(theirs, inputs).detach().numpy(), dict(inputs)
    batch = batch_of(ours, mine) if len(ours.arch.stacks) == 1 or "decoder_input_ids" in inputs else None
    if batch is None:  # Their task classes give the decoder the input, shifted.
        mine["decoder_input_ids"] = np.pad(
            inputs["input_ids"][:, :-1], [(0, 0), (1, 0)], constant_values=ours.framing.decoder_start
        )
        batch = batch_of(ours, mine)
        batch = batch._replace(decoder=batch.decoder._replace(segments=batch.encoder.segments))
    gap = np.abs(jax.jit(ours.apply)(ours.params, batch) - expected)
    return float((gap[batch.last.segments > 0] if gap.ndim == 3 else gap).max())


def reopen(auto, folder):
    model, report = getattr(hf, f"AutoModelFor{auto}").from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_in_and_out(cli, tmp_path, case):
    theirs = make(case, tmp_path / "in")
    ours, inputs = bertgpt.load(tmp_path / "in"), inputs_for(theirs)
    cli("export", tmp_path / "in", "--out", tmp_path / "out")
    gaps = difference(ours, theirs, inputs), difference(ours, reopen(CASES[case][0], tmp_path / "out"), inputs)
    assert max(gaps) < 1e-4
    buffers = 440 * (case == "bart")  # Its output bias is a parameter here, unless it is all zeros.
    assert cli.json("info", tmp_path / "in")["parameters"] == theirs.num_parameters() + buffers
    print(f"parity {case}: {max(gaps):.1e}")


HEADS = ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
TASKS = [
    (case, head)
    for case in ("bert", "roberta", "distilbert", "modernbert", "gpt2", "qwen3", "t5", "bart")
    for head in HEADS
]
TASKS.remove(("bart", "TokenClassification"))  # They have none.
SAMPLED = ("bert", "modernbert", "gpt2", "t5")


@pytest.mark.parametrize("case, head", [task if task[0] in SAMPLED else exhaustive(*task) for task in TASKS])
def test_task_heads_agree_in_and_out(cli, tmp_path, case, head):
    options = {} if head == "QuestionAnswering" else {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    theirs = make(
        case, tmp_path / "in", head, **options | ({"classifier_pooling": "mean"} if case == "modernbert" else {})
    )
    ours, inputs = bertgpt.load(tmp_path / "in"), inputs_for(theirs)
    cli("export", tmp_path / "in", "--out", tmp_path / "out")
    again = reopen(head, tmp_path / "out")
    assert difference(ours, theirs, inputs) < 1e-4
    assert torch.equal(their_logits(again, inputs), their_logits(theirs, inputs))
    assert not options or list(ours.heads[0].labels) == list(again.config.id2label.values()) == ["no", "maybe", "yes"]


@pytest.mark.parametrize("case", ["bert", "qwen3", "t5", "bart"])
def test_gradients_agree(tmp_path, case):
    theirs = make(case, tmp_path)
    ours, inputs = bertgpt.load(tmp_path), inputs_for(theirs)
    batch = batch_of(ours, inputs)
    weights = batch.last.segments / batch.last.segments.sum()
    target = bertgpt.Target(None, batch.last.ids[:, ::-1].copy(), weights)

    def loss(params):
        bound = ours.module.bind({"params": params})
        return bound.cross_entropy(bound(batch), target)

    losses = torch.nn.functional.cross_entropy(
        their_logits(theirs, inputs).transpose(1, 2), torch.tensor(target.labels).long(), reduction="none"
    )
    (losses * torch.tensor(weights)).sum().backward()
    kind, grads = ARCHITECTURES[case], flatten_dict(jax.device_get(jax.jit(jax.grad(loss))(ours.params)), sep="/")
    found = tensors.scatter(list(tensors.links(kind, ours.module, None)), grads, kind.prefix)
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=1e-5, rtol=1e-3, err_msg=name)


def test_a_new_t5_that_says_it_is_untied_and_has_no_output_matrix(tmp_path):
    theirs = make("t5", tmp_path, tie_word_embeddings=False)
    assert difference(bertgpt.load(tmp_path), theirs, inputs_for(theirs)) < 1e-4


def test_sharded_bfloat16_weights(tmp_path):
    make("llama", tmp_path / "whole").to(torch.bfloat16).save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "sharded", dtype=torch.float32)
    assert difference(bertgpt.load(tmp_path / "sharded"), theirs, inputs_for(theirs)) < 1e-4


RECIPES = {"bert": MASKED, "roberta": MASKED, "modern_bert": MASKED, "gpt": CAUSAL, "modern_gpt": CAUSAL}
RECIPES |= {"t5": SEQ2SEQ, "t5:tiny-v1.1": SEQ2SEQ, "bart": SEQ2SEQ, "modern_gpt with experts": CAUSAL}


@pytest.mark.parametrize("recipe", sample(RECIPES, "modern_bert", "gpt", "t5", "modern_gpt with experts"))
def test_a_model_trained_here_opens_in_transformers(cli, text, tmp_path, recipe):
    keys = {"model__mlp__name": "experts", "model__mlp__layers": "0,1"} if "experts" in recipe else {}
    cli("train", *flags(recipe.split()[0], text, **keys), "--workdir", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "out")
    ours, theirs = bertgpt.load(tmp_path / "run"), reopen(RECIPES[recipe], tmp_path / "out")
    texts = ["The cat purrs at bodega.", "  Naïve\t\u2581<0x41>"]
    tokenizer, (prefix, suffix) = (
        hf.AutoTokenizer.from_pretrained(tmp_path / "out"),
        (ours.framing.prefix, ours.framing.suffix),
    )
    assert tokenizer(texts).input_ids == [[*prefix, *ours.tokenizer.encode(text), *suffix] for text in texts]
    assert tokenizer.batch_decode(tokenizer(texts).input_ids, skip_special_tokens=True) == texts
    inputs = dict(tokenizer(texts, padding=True, return_tensors="np"))
    inputs |= {"decoder_input_ids": inputs["input_ids"][:1, :6].repeat(2, 0)} if RECIPES[recipe] == SEQ2SEQ else {}
    assert difference(ours, theirs, inputs) < 1e-4
    if RECIPES[recipe] != MASKED:
        written = theirs.generate(**tokenizer(texts[:1], return_tensors="pt"), max_new_tokens=5)[0].tolist()
        new = ours.generate(texts[0], 5)[0]["ids"]
        assert written[-len(new) :] == new


@pytest.mark.parametrize(
    "kind, size, recipe",
    [("sp-bpe", 440, "roberta"), ("byte-bpe", 440, "bart"), ("bpe", 240, "gpt"), ("wordpiece", 240, "bert")],
)
def test_each_kind_of_tokenizer_exports(text, tmp_path, kind, size, recipe):
    job = make_job(recipe, text, tokenizer__kind=kind, tokenizer__vocab_size=size, tokenizer__lowercase=kind == "bpe")
    for name, content in vocabulary.write(job.data.tokenizer, job.data.template, job.model.arch).items():
        (tmp_path / name).write_bytes(content)
    theirs, ours = hf.AutoTokenizer.from_pretrained(tmp_path), job.data.tokenizer
    for line in [*stories(20, seed=4), "  Naïve\t\u2581<0x41> 猫"]:
        assert theirs(line).input_ids == [*job.data.template.prefix, *ours.encode(line), *job.data.template.suffix]
        assert theirs.decode(theirs(line).input_ids, skip_special_tokens=True) == ours.decode(ours.encode(line))


SETTINGS = [
    {"num_beams": 3},
    {
        "num_beams": 3,
        "length_penalty": 2.0,
        "no_repeat_ngram_size": 2,
        "forced_bos_token_id": 7,
        "forced_eos_token_id": 2,
    },
    {"num_beams": 2, "early_stopping": True, "min_new_tokens": 3},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
]


@pytest.mark.parametrize("case", ["llama", "bart"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_generation_settings_mean_what_they_do_in_transformers(tokenizer, tmp_path, case, settings):
    theirs = make(case, tmp_path, std=0.5)  # Large enough for the next token to depend on the context.
    # With many end tokens, beams finish at different lengths.
    settings = {"eos_token_id": [2, *range(400, 440)], "pad_token_id": 1, "decoder_start_token_id": 2, **settings}
    settings = {key: value for key, value in settings.items() if case == "bart" or key != "forced_bos_token_id"}
    theirs.generation_config = hf.GenerationConfig(**settings)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenizer.json").write_text(tokenizer.as_json())
    prompts = ["The cat", "The owl hoots at bodega. The", "The frog croaks", "zy zy", "a", "The lion roars at"]
    for prompt, result in zip(prompts, bertgpt.load(tmp_path).generate(prompts, 12), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = theirs.generate(ids, max_new_tokens=12)
        assert result["ids"] == expected[0, 1 if case == "bart" else ids.shape[1] :].tolist()


def test_a_discriminator_goes_out_and_comes_in_as_electra(cli, text, tmp_path):
    cli("train", *flags("electra", text, steps=4), "--workdir", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "out")
    theirs = reopen("PreTraining", tmp_path / "out")
    ids = np.arange(200, 212)[None]
    expected = theirs(input_ids=torch.tensor(ids)).logits.detach().numpy()
    assert type(theirs).__name__ == "ElectraForPreTraining"
    for name in ("run", "out"):
        ours = bertgpt.load(tmp_path / name)
        bound = ours.module.bind({"params": ours.params})
        found = bound.logits(bound(rows(ours.module, ids)), name="replaced")[..., 0]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "recipe, keys, auto", [("t5", {"model__share_stacks": True}, SEQ2SEQ), ("gpt_bert", {}, CAUSAL)]
)
def test_shared_stacks_and_gpt_bert_export_as_ordinary_models(cli, text, tmp_path, recipe, keys, auto):
    cli("train", *flags(recipe, text, steps=4, **keys), "--workdir", tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "out")
    theirs = reopen(auto, tmp_path / "out")
    assert difference(bertgpt.load(tmp_path / "run"), theirs, inputs_for(theirs)) < 1e-4
