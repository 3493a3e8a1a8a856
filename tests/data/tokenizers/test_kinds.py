import functools
import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from helpers import KINDS, PAIRED, RECIPES, make_job, stories
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bertgpt import UserError
from bertgpt.data import tokenizers
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.training import sample
from bertgpt.settings import TokenizerSettings

LOSSLESS = ["unigram", "sp-bpe", "byte-bpe"]
SPELT = "<pad> </s> <s> [MASK] <mask> <sep> <unk> <extra_id_0> <0x41> <|tool|> ## ##a"
STRINGS = st.text(st.characters(exclude_categories=())) | st.text(" \t\n\r\0\u2581\ufeff\ufffd\u2585The catÉﬁ猫")
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@functools.cache
def trained(kind, **options):
    texts = [f"{story} {SPELT} Élan fi 猫" for story in stories(200)]
    size = 450 if kind in LOSSLESS else 290
    return tokenizers.train(texts, TokenizerSettings(kind, size, special=("<|tool|>",), **options))


@pytest.mark.parametrize("kind", LOSSLESS)
@seeded
@given(string=STRINGS)
@example(string="")
@example(string="  two  spaces \u2581 and a block\u2581")
@example(string="\ud83d\ude00 \udcff")
@example(string="ｆｕｌｌ ﬁ e\u0301 \u00e9")
def test_any_string_survives_and_offsets_point_at_each_tokens_characters(kind, string):
    tokenizer = trained(kind)
    ids, offsets = tokenizer.encode_with_offsets(string)
    assert tokenizer.lossless and tokenizer.decode(ids) == string and ids == tokenizer.encode(string)
    owners = [index for index, character in enumerate(string) for _ in character.encode(errors="surrogatepass")]
    for token, (start, end) in zip(ids, offsets, strict=True):
        own, owners = owners[: len(tokenizer.pieces[token])], owners[len(tokenizer.pieces[token]) :]
        assert (start, end) == (own[0], own[-1] + 1)
    assert not owners


@pytest.mark.parametrize(
    "kind, options", [("bpe", {}), ("wordpiece", {}), *((k, {"normalize": "nfkc", "lowercase": True}) for k in KINDS)]
)
@seeded
@given(string=st.text(" \t\nThe catÉﬁ猫,.ｃ"))
def test_offsets_of_lossy_kinds_point_into_the_text_as_it_was_given(kind, options, string):
    tokenizer = trained(kind, **options)
    ids, offsets = tokenizer.encode_with_offsets(string)
    assert not tokenizer.lossless and offsets == sorted(offsets)
    for token, (start, end) in zip(ids, offsets, strict=True):
        span = unicodedata.normalize("NFKC", string[start:end]).lower() if options else string[start:end]
        assert span and tokenizer.pieces[token].strip() in span.encode()
    covered = {place for start, end in offsets for place in range(start, end)}
    assert covered >= {place for place, character in enumerate(string) if not character.isspace()}


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_are_counted_and_their_spelling_stays_text(kind):
    tokenizer = trained(kind)
    *named, sentinels, unknown = tokenizer.special
    assert tokenizer.kind == kind and tokenizer.vocab_size == (450 if kind in LOSSLESS else 290)
    assert len({*named, *sentinels}) == 105 and tokenizer.decode([*named, *sentinels]) == ""
    assert unknown == (-1 if kind == "byte-bpe" else 3)
    ids = tokenizer.encode(SPELT)
    assert tokenizer.byte_lengths[ids].all() and tokenizer.decode(ids).replace(" ", "") == SPELT.replace(" ", "")
    assert [tokenizer.spelling(token) for token in tokenizer.encode_prompt("<|tool|> <mask>")] == ["<|tool|>", "<mask>"]


@pytest.mark.parametrize("kind", LOSSLESS[:2])
@seeded
@given(string=st.text(" \nThe catÉ猫<0x41>\u2581") | st.sampled_from(stories(20, seed=9)))
def test_sentencepiece_gives_the_same_ids_as_its_export(kind, string):
    assert exported(kind).encode(string) == trained(kind).encode(string)


@functools.cache
def exported(kind):
    return HuggingFace(trained(kind).as_json(), {})


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_serves_each_recipe(text, kind):
    size = 440 if kind in LOSSLESS else 240
    for recipe in RECIPES + PAIRED:
        job = make_job(recipe, text, tokenizer__kind=kind, tokenizer__vocab_size=size)
        target = job.data.loader.at(0).batch.targets["tokens"]
        assert job.data.tokenizer.kind == kind and target.weights.sum() >= 8 and target.labels.max() < size
    ids = job.data.tokenizer.encode("The cat purrs at kilubozy.")
    assert job.data.tokenizer.word_starts(np.array([ids])).sum() == 6 and job.data.tokenizer.ends_sentence[ids[-1]]


def test_the_number_of_cores_changes_no_tokenizer(text):
    script = f"""
import os
if hasattr(os, "sched_setaffinity"):  # All the cores are more than this worker's share.
    alone = os.environ["RAYON_NUM_THREADS"] == "1"
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))] if alone else range(os.cpu_count()))
from bertgpt import settings
from bertgpt.data import tokenizers
for kind, size in zip({KINDS}, (440, 440, 240, 440, 240)):
    print(tokenizers.train([open({str(text)!r}).read()], settings.TokenizerSettings(kind, size)).fingerprint)
"""
    environments = (os.environ | {"RAYON_NUM_THREADS": count, "PYTHONHASHSEED": count} for count in "17")
    one, many = (subprocess.check_output([sys.executable, "-c", script], env=env).split() for env in environments)
    assert one == many and len(set(one)) == 5


def test_one_long_line_is_not_dropped():
    tokenizer = tokenizers.train([" ".join(stories(400))], TokenizerSettings(vocab_size=440))
    assert len(tokenizer.encode(" croaks")) == 1


def test_the_sample_is_bounded_and_even():
    kept = [int(passage) for passage in sample((f"{n:010}" for n in range(100_000)), 20_000)]
    assert len(kept) == 2000
    assert np.histogram(kept, 4, (0, 100_000))[0].min() > 430


@pytest.mark.parametrize("kind", KINDS)
def test_a_size_that_the_text_cannot_give_is_refused_with_one_that_it_can(kind):
    def train(size):
        return tokenizers.train(stories(50), TokenizerSettings(kind, size))

    with pytest.raises(UserError, match="vocab_size=100 is too small") as refusal:
        train(100)
    assert train(least := int(str(refusal.value).split()[-1])).vocab_size == least
    with pytest.raises(UserError, match=r"vocab_size=30000 .*at most \d+") as refusal:
        train(30_000)
    most = int(str(refusal.value).split("at most ")[1].split(",")[0])
    assert train(most).vocab_size == most


def test_words_start_at_spaces_and_punctuation(tokenizer):
    ids = tokenizer.encode('The xylophone said "naïve".\nZoë')
    cuts = np.flatnonzero(tokenizer.word_starts(np.array([ids]))[0])
    words = [tokenizer.decode(word) for word in np.split(ids, cuts[1:])]
    assert [word.strip() for word in words if word.strip()] == [
        "The",
        "xylophone",
        "said",
        '"',
        "naïve",
        '"',
        ".",
        "Zoë",
    ]


def test_a_vocab_txt_is_decoded_as_other_text_is(tmp_path):
    path = tmp_path / "vocab.txt"
    pieces = "[UNK]\r\n[CLS]\r\n[SEP]\r\nCafé\r\n"
    path.write_bytes(pieces.encode("utf-16"))
    assert tokenizers.find(str(path)).encode("Café") == [3]
    path.write_bytes(pieces.encode("cp1252"))
    with pytest.raises(UserError, match="line 4: this is not utf-8 text"):
        tokenizers.find(str(path))


def test_a_damaged_file_is_refused(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    assert tokenizers.load(tmp_path).encode("The cat") == tokenizer.encode("The cat")
    (tmp_path / "sentencepiece.model").write_bytes(b"junk")
    with pytest.raises(UserError, match="damaged"):
        tokenizers.load(tmp_path)
