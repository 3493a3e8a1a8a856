"""Entities under each tagging scheme."""

import random

import pytest

from bertgpt.tasks.finetuning import schemes

# The tags of an entity: alone in one word, and then its first, inner and last words.
SPELLINGS = {"IOB2": "BBII", "IOB1": "IIII", "IOE2": "EIIE", "IOE1": "IIII", "IOBES": "SBIE", "BILOU": "UBIL"}


def sentence(scheme, draw):
    """Tags, and the entities that they mark."""
    single, first, inner, last = SPELLINGS[scheme]
    tags, entities = [], []
    for _ in range(draw.randint(1, 6)):
        tags += ["O"] * draw.randint(0, 1)
        kind, length = draw.choice(["LOC", "WORK-OF-ART"]), draw.randint(1, 4)
        places = [single] if length == 1 else [first, *[inner] * (length - 2), last]
        touches = bool(tags) and tags[-1][2:] == kind
        if touches and scheme == "IOB1":
            places[0] = "B"
        if touches and scheme == "IOE1":
            tags[-1] = f"E-{kind}"
        entities.append((kind, len(tags), len(tags) + length - 1))
        tags += [f"{place}-{kind}" for place in places]
    return tags, entities


def entities_of(sentences):
    scheme = schemes.find(tag for tags in sentences for tag in tags)
    return [scheme.entities(tags) for tags in sentences]


@pytest.mark.parametrize("scheme", SPELLINGS)
def test_entities_agree_with_seqeval(scheme):
    peer = pytest.importorskip("seqeval.scheme")
    from seqeval.metrics.sequence_labeling import get_entities

    draw = random.Random(0)
    sentences, planted = zip(*(sentence(scheme, draw) for _ in range(500)), strict=True)
    assert entities_of(sentences) == list(planted)
    if scheme != "BILOU":  # Its default mode does not know L and U.
        assert [get_entities(tags) for tags in sentences] == list(planted)
    if scheme != "IOE1":  # Its strict mode misses an entity of one word that is tagged E.
        strict = peer.Entities(sentences, getattr(peer, scheme)).entities
        assert [[(x.tag, x.start, x.end - 1) for x in found] for found in strict] == list(planted)


def test_a_models_broken_tags_are_read_as_seqeval_reads_them():
    metrics = pytest.importorskip("seqeval.metrics.sequence_labeling")
    draw = random.Random(0)
    tags = ["O", *(f"{place}-{kind}" for place in "BIES" for kind in "XY")]
    sentences = [draw.choices(tags, k=12) for _ in range(500)]
    assert entities_of(sentences) == [metrics.get_entities(tags) for tags in sentences]


@pytest.mark.parametrize(
    "tags, kind",
    [
        ("B-LOC M-LOC E-LOC O S-LOC", "LOC"),
        ("B-LOC M-LOC E-LOC O W-LOC", "LOC"),
        ("b-loc i-loc i-loc o b-loc", "loc"),
        ("B_LOC I_LOC L_LOC O U_LOC", "LOC"),
        ("LOC-B LOC-I LOC-I O LOC-B", "LOC"),
        ("B I I O B", "entity"),
        ("B M E O S", "entity"),
    ],
)
def test_other_spellings_mark_the_same_entities(tags, kind):
    assert entities_of([tags.split()]) == [[(kind, 0, 2), (kind, 4, 4)]]


def test_a_stray_tag_does_not_hide_the_scheme():
    scheme = schemes.find(["b-per", "m-per", "e-per", "o", "[PAD]"])
    assert scheme.entities(["b-per", "m-per", "e-per", "o"]) == [("per", 0, 2)]


def test_a_plain_tag_may_look_like_a_prefix():
    assert entities_of([["S", "NP", "e-mail"]]) == [[("S", 0, 0), ("NP", 1, 1), ("e-mail", 2, 2)]]
