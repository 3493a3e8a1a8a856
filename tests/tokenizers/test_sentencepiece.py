import numpy as np
import pytest
from helpers import stories
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bertgpt import UserError, tokenizers
from bertgpt.settings import TokenizerSettings


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=())) | st.text(" \t\n\r\0\u2581\ufeff\ufffd\u2585The cat"))
@example("")
@example("  two  spaces \u2581 and a block\u2581")
@example("\ud83d\ude00 \udcff")
@example("ｆｕｌｌ ﬁ e\u0301 \u00e9")
def test_any_string_survives(tokenizer, string):
    ids = tokenizer.encode(string)
    assert tokenizer.decode(ids) == string
    assert tokenizer.byte_lengths[ids].sum() == len(string.encode(errors="surrogatepass"))


def test_text_that_spells_a_special_token_stays_text():
    spelt = "<pad> </s> <s> [MASK] <mask> <sep> <unk> <extra_id_0> <0x41>"
    tokenizer = tokenizers.train([f"{story} {spelt}" for story in stories(200)], TokenizerSettings(vocab_size=440))
    ids = tokenizer.encode(spelt)
    assert tokenizer.byte_lengths[ids].all()
    assert tokenizer.decode(ids) == spelt


def test_special_tokens_are_counted_in_the_size(tokenizer):
    *named, sentinels = tokenizer.special
    assert tokenizer.vocab_size == 440
    assert len({*named, *sentinels}) == 105
    assert tokenizer.decode([*named, *sentinels]) == ""


def test_one_long_line_is_not_dropped():
    tokenizer = tokenizers.train([" ".join(stories(400))], TokenizerSettings(vocab_size=440))
    assert len(tokenizer.encode(" croaks")) == 1


def test_training_is_repeatable():
    first, second = (tokenizers.train(stories(200), TokenizerSettings(vocab_size=430)) for _ in range(2))
    assert first.fingerprint == second.fingerprint


def test_the_sample_is_bounded_and_even():
    kept = [int(passage) for passage in tokenizers.sample((f"{n:010}" for n in range(100_000)), 20_000)]
    assert len(kept) == 2000
    assert np.histogram(kept, 4, (0, 100_000))[0].min() > 430


@pytest.mark.parametrize("size, advice", [(100, "too small"), (363, "at least"), (30_000, "at most")])
def test_a_size_that_the_text_cannot_give_is_refused(size, advice):
    with pytest.raises(UserError, match=f"vocab_size={size} .*{advice}"):
        tokenizers.train(stories(50), TokenizerSettings(vocab_size=size))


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


def test_a_damaged_file_is_refused(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    assert tokenizers.load(tmp_path).encode("The cat") == tokenizer.encode("The cat")
    (tmp_path / "sentencepiece.model").write_bytes(b"junk")
    with pytest.raises(UserError, match="damaged"):
        tokenizers.load(tmp_path)
