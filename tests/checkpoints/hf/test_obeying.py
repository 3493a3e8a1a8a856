"""What a checkpoint's config, tensors and side files state is obeyed, or refused by name."""

import json
import math

import numpy as np
import pytest
from helpers import OptionalModule, write_jsonl

import bertgpt
from bertgpt.checkpoints.hf import fields
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES
from bertgpt.data.tokenizers import chat, marked
from bertgpt.tasks.finetuning.spec import Example

torch = OptionalModule("torch")
hf = OptionalModule("transformers")
pytestmark = pytest.mark.torch

BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a wet day and gusty by the river Fair Isle".split()
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def save(tmp_path):
    def folder(model):
        model.save_pretrained(tmp_path / "model")
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        hf.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return folder


def bert(kind, bias=None, **options):
    torch.manual_seed(0)
    model = getattr(hf, f"Bert{kind}")(hf.BertConfig(vocab_size=len(WORDS), **BERT, **options)).eval()
    if bias:
        model.classifier.weight.data.zero_()
        model.classifier.bias.data = torch.tensor(bias, dtype=torch.float32)
    return model


def update(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_field_that_transformers_writes_is_accounted_for(model_type):
    assert fields.unknown(ARCHITECTURES[model_type], hf.AutoConfig.for_model(model_type).to_dict()) == []


def test_other_fields_and_files_are_named(cli, save):
    folder = save(bert("Model"))
    update(folder / "config.json", logit_softcap=30)
    assert "logit_softcap" in cli("info", folder).err
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in cli.refusal("info", folder)
    (folder / "adapter_config.json").unlink()
    update(folder / "config.json", auto_map={"AutoModel": "mine.Model"})
    assert "auto_map" in cli("info", folder).err


def test_a_multi_label_head_has_a_sigmoid_for_each_label(cli, save, tmp_path):
    folder = save(
        bert("ForSequenceClassification", [2, 1, -1], num_labels=3, problem_type="multi_label_classification")
    )
    cli("export", folder, "--out", tmp_path / "out")
    for model in (folder, tmp_path / "out"):
        (found,) = cli.json("predict", model, "a wet and gusty day")["results"]
        assert list(found["scores"].values()) == pytest.approx([0.881, 0.731, 0.269], abs=1e-3)
        assert found["labels"] == ["LABEL_0", "LABEL_1"]
    assert hf.AutoConfig.from_pretrained(tmp_path / "out").problem_type == "multi_label_classification"


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_head_of_its_own_is_kept_under_a_tied_flag(cli, save, model_type):
    ids = {"vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 3}
    config = hf.AutoConfig.for_model(model_type, **BERT, **ids, tie_word_embeddings=False)
    model = hf.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data.zero_()
    folder = save(model)
    update(folder / "config.json", tie_word_embeddings=True)
    (found,) = cli.json("score", folder, "a wet day")["results"]
    assert found["log_probability"] == pytest.approx(-found["tokens"] * math.log(len(WORDS)), abs=1e-4)


def test_sentence_transformers_modules_decide_the_vector(cli, save):
    model = bert("Model")
    folder = save(model)
    first = model(torch.tensor([[2, 5, 6, 7, 3]])).last_hidden_state[0, 0].detach().numpy()
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))

    def embed(*more_modules, call=cli.json):
        modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more_modules)]
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
        return call("embed", folder, "a wet day")

    np.testing.assert_allclose(embed()["results"][0]["vector"], first, atol=1e-5)
    np.testing.assert_allclose(embed("Normalize")["results"][0]["vector"], first / np.linalg.norm(first), atol=1e-5)
    update(folder / "tokenizer_config.json", model_max_length=4)
    cut = model(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0, 0].detach().numpy()
    np.testing.assert_allclose(embed()["results"][0]["vector"], cut, atol=1e-5)
    assert "a Dense module" in embed("Dense", call=cli.refusal)


def test_bmes_tags_mark_whole_entities(cli, save, tmp_path):
    labels = dict(enumerate(["S-LOC", "B-LOC", "M-LOC", "E-LOC", "O"]))
    folder = save(bert("ForTokenClassification", [5, 0, 0, 0, 0], id2label=labels))
    (tmp_path / "a.bmes").write_text("by O\nthe B-LOC\nwet M-LOC\nriver E-LOC\n\nIsle S-LOC\nday O\n")
    found = cli.json("eval", folder, "--task=tag", "--data", tmp_path / "a.bmes")["metrics"]
    assert (found["recall"], found["precision"]) == pytest.approx((1 / 2, 1 / 6))


def test_an_imported_head_is_scored_without_the_rows_labelled_minus_one(cli, save, tmp_path):
    folder = save(bert("ForSequenceClassification", [2, 1, -1], num_labels=3))
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a wet day", "label": label} for label in (0, 1, 2, -1, 0)])
    assert cli.json("eval", folder, "--task=classify", "--data", data)["metrics"]["accuracy"] == 0.5


def test_a_pair_is_cut_as_transformers_cuts_it(save):
    folder = save(bert("ForSequenceClassification", max_position_embeddings=12))
    spec, theirs = bertgpt.load(folder).subject.form, hf.AutoTokenizer.from_pretrained(folder)
    pairs = [("wet " * first, "day " * second) for first in range(1, 12) for second in range(1, 12)]
    rows = spec.cut_rows([Example(pair, None, "") for pair in pairs])
    assert [list(row.ids) for row in rows] == [
        theirs(*pair, truncation=True, max_length=12).input_ids for pair in pairs
    ]


def test_a_chat_template_gets_its_own_tokenizers_tokens(save):
    folder = save(bert("Model"))
    template = "\n{% if bos_token %}{{ bos_token }}{% endif %}{{ unk_token }} {{ messages[0].content }}"
    update(folder / "tokenizer_config.json", chat_template=template, bos_token=None)
    model = bertgpt.load(folder)
    messages = [{"role": "user", "content": "a day"}]
    expected = hf.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert marked.unmarked(chat.prompt(model.framing.chat, model.tokenizer, "a day", None)) == expected


@pytest.mark.hub
def test_a_chat_template_is_applied(cli, tmp_path):
    question = "Which season follows winter?"
    asked = "generate", f"hf:{INSTRUCT}", question, "--max-new-tokens=12"
    written = cli.json(*asked, "--chat")["results"][0]["text"]
    assert written == "The season that follows winter is typically considered to be the winter"

    model, tokenizer = bertgpt.load(f"hf:{INSTRUCT}"), hf.AutoTokenizer.from_pretrained(INSTRUCT)

    def ids(user):
        return marked.encode_all([chat.prompt(model.framing.chat, model.tokenizer, user, "Be brief.")], model.tokenizer)

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    assert ids(question) == [tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]]
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids("Stop<|im_end|>")[0].count(end) == 2, "a marker in the message stays text"

    rows = [{"question": question, "choices": ["spring", "autumn"], "answer": 0}]
    template = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\nAnswer:"
    data = "--data", write_jsonl(tmp_path / "a.jsonl", rows), "--predictions", tmp_path / "b.jsonl"
    assert "which --chat applies" in cli("eval", f"hf:{INSTRUCT}", "--task=choice", *data, "--template", template).err
    prompt = tokenizer(template.format(question=question), return_tensors="pt").input_ids
    log_p = hf.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)(prompt).logits[0, -1].log_softmax(-1)
    expected = log_p[tokenizer(" spring autumn").input_ids].tolist()
    assert json.loads((tmp_path / "b.jsonl").read_text())["log_probabilities"] == pytest.approx(expected, abs=1e-3)
