"""Exports and imports, with no torch."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import flags, results
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bertgpt
from bertgpt.checkpoints import exports
from bertgpt.checkpoints.hf import exporting
from bertgpt.checkpoints.stored import Stored
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference.decoding.generate import settle
from bertgpt.inference.decoding.options import Generation


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "gpt"
    exports.export(str(trained("modern_gpt")), str(folder))
    return folder


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("format", ["hf", "bertgpt"])
@pytest.mark.parametrize("recipe", ["modern_gpt", "modern_bert"])
def test_an_export_loads_as_the_same_model(cli, trained, tmp_path, recipe, format):
    cli("export", trained(recipe), "--out", tmp_path / "out", "--format", format)
    run, again = bertgpt.load(trained(recipe)), bertgpt.load(tmp_path / "out")
    texts = ["The cat purrs at bodega.", "Naïve </s> <mask>"]
    assert again.score(texts) == run.score(texts)
    assert cli.json("info", tmp_path / "out")["parameters"] == cli.json("info", trained(recipe))["parameters"]
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir() if path.is_file()}) == 1
    assert "already exists" in cli.refusal("export", trained(recipe), "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.fixture(scope="module")
def converted(tokenizer):
    return HuggingFace(tokenizer.as_json(), {"end": "</s>"})


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text() | st.text(" \n\u2581<>x0A4bodegazyThe cat"))
@example("<0x41> <s> <mask> <unk> bobobobo dededede")
def test_the_exported_tokenizer_gives_the_same_ids(tokenizer, converted, string):
    assert converted.encode(string) == tokenizer.encode(string)
    assert converted.decode(converted.encode(string)) == string


@pytest.mark.parametrize(
    "config, option",
    [
        ("gpt:gpt1", "model.norm_position=post"),
        ("gpt:gpt3-125m", "model.windows=[0, 256]"),
        ("gpt model.causal=false", "model.causal=False"),
        ("gpt model.attention_scale=0.3", "model.attention_scale=0.3"),
        ("modern_gpt model.rotary_bases=10,20", "model.rotary_bases"),
        ("modern_bert model.windows=4,8", "model.windows"),
        ("bert model.tied=false", "model.tied=False"),
        ("t5 model.scale_output=false", "model.scale_output=False"),
    ],
)
def test_a_model_that_no_stock_architecture_expresses_is_refused(tokenizer, config, option):
    name, *pairs = config.split()
    values = bertgpt.config.override(
        bertgpt.config.to_flat(bertgpt.get_config(name)), dict(p.split("=") for p in pairs)
    )
    arch = bertgpt.config.resolve(values).settings.model.filled(440, 32)
    with pytest.raises(bertgpt.UserError, match="--format bertgpt") as error:
        exporting.describe(Stored("", arch, (), TokenTemplate(), tokenizer, None))
    assert option in str(error.value)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "mamba"}, "model type 'mamba' is not supported"),
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn' is not supported"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 1}, "tensors that are not supported: model.layers.1."),
        ({"num_hidden_layers": 3}, "tensors missing: layers.2."),
        ({"intermediate_size": 7}, "config.json implies (32, 7)"),
        ({"hidden_size": None}, "width must be a whole number"),
    ],
    ids=str,
)
def test_what_is_unsupported_is_named(cli, copy, changes, message):
    edit(copy / "config.json", **changes)
    assert message in cli.refusal("score", copy, "The")


def test_missing_or_damaged_files_are_named(cli, copy, tmp_path):
    cli("export", copy, "--out", tmp_path / "own", "--format", "bertgpt")
    (tmp_path / "own/params.safetensors").write_bytes((tmp_path / "own/params.safetensors").read_bytes()[:-1] + b"\x7f")
    assert "damaged" in cli.refusal("score", tmp_path / "own", "The")
    (copy / "tokenizer.json").unlink()
    assert "no tokenizer.json" in cli.refusal("score", copy, "The")
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:-10])
    assert "damaged" in cli.refusal("score", copy, "The")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    assert "Pickled weights" in cli.refusal("score", copy, "The")


def test_files_without_the_prefix_or_with_a_copy_of_the_embedding(exported, copy):
    weights = {
        name.removeprefix("model."): x for name, x in safetensors.numpy.load_file(copy / "model.safetensors").items()
    }
    weights["lm_head.weight"] = weights.pop("embed_tokens.weight")
    safetensors.numpy.save_file(weights, copy / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, bertgpt.load(copy).params, bertgpt.load(exported).params)


def test_a_flag_wins_over_the_checkpoints_settings_and_plain_ignores_them(cli, exported, copy):
    def ids(model, *options):
        return cli.json("generate", model, "The cow", *options)["results"][0]["ids"]

    edit(
        copy / "generation_config.json",
        max_new_tokens=3,
        min_new_tokens=3,
        forced_bos_token_id=400,
        do_sample=True,
        temperature=50,
    )
    assert len(ids(copy)) == 3 and ids(copy)[0] == 400
    assert (
        ids(copy, "--temperature", 0)
        == ids(exported, "--max-new-tokens", 3, "--min-new-tokens", 3, "--forced-first", 400)
        != ids(copy)
    )
    assert ids(copy, "--plain", "--max-new-tokens", 5) == ids(exported, "--max-new-tokens", 5)
    assert settle(Generation(beams=4), {"temperature": 0}) == Generation()
    assert "440 ids" in cli.refusal("generate", copy, "The", "--forced-first", 440)
    assert "does not sample" in cli.refusal("generate", copy, "The", "--beams", 2, "--top-k", 5)


def test_init_from_a_checkpoint_continues_where_it_left_off(cli, trained, copy, text, tmp_path):
    options = flags("gpt", text, init=copy, steps=1, optim__lr=0)
    line = cli.json("train", *options, "--workdir", tmp_path / "run")
    assert line["valid/loss"] == pytest.approx(results(trained("modern_gpt"))[-1]["valid/loss"], rel=1e-5)
    assert "use init" in cli.refusal("train", *flags("gpt", text, branch=copy), "--workdir", tmp_path / "other")
    shutil.rmtree(copy)
    assert cli.json("train", *options, "--workdir", tmp_path / "run") == line


def test_special_tokens_that_a_task_needs_are_appended(converted):
    extended = converted.having(["start", "mask"])
    assert converted.special.start == converted.special.end != extended.special.start == 440
    assert extended.encode_prompt("The <mask>") == [*converted.encode("The"), extended.special.mask]
