"""The schemes by which tags mark entities, such as BIO, BIOES, BILOU and BMES, and the entities that they give."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A prefix's letter, and what it means: an entity's beginning, its inside, its end, or all of a single word.
_PLACES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
PREFIXED = re.compile(r"(?P<place>[BIESLU])[-_](?P<type>.+)")
_ANY_PREFIXED = re.compile(rf"(?P<place>[{''.join(_PLACES)}])[-_](?P<type>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(rf"(?P<type>.+)[-_](?P<place>[{''.join(_PLACES)}])", re.IGNORECASE)
_UNTYPED = re.compile(rf"(?P<place>[{''.join(_PLACES)}])(?P<type>)", re.IGNORECASE)
UNTYPED = "entity"  # The type of every entity in a scheme that names none.

Entity = tuple[str, int, int]  # Its type, its first word and its last word.


class Scheme(NamedTuple):
    pattern: re.Pattern[str]
    """Of a tag that gives a word's place in its entity. Any other tag is plain, and is its own type."""
    outside: tuple[str, ...]
    """The tags of a word that is in no entity."""

    def type_of(self, tag: str) -> str:
        """PER for B-PER."""
        match = self.pattern.fullmatch(tag)
        return (match["type"] or UNTYPED) if match else tag

    def completed(self, tags: Iterable[str]) -> set[str]:
        """A rare type may have shown only its B- tag, so every type gets every prefix."""
        tags = set(tags)
        matches = [match for tag in tags if (match := self.pattern.fullmatch(tag))]
        forms = {(match.string[: match.start("type")], match.string[match.end("type") :]) for match in matches}
        return tags | {before + match["type"] + after for before, after in forms for match in matches}

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """By conlleval's rules, in which a stray I- starts an entity.

        A plain tag joins like neighbours, unless the tag set has no O, as with parts of speech.
        """
        plain_place = "I" if self.outside else "S"
        found: list[Entity] = []
        open_type = None  # The type of the entity that the next word may continue.
        for word, tag in enumerate(tags):
            if tag in self.outside:
                open_type = None
                continue
            match = self.pattern.fullmatch(tag)
            place = _PLACES[match["place"].upper()] if match else plain_place
            entity_type = self.type_of(tag)
            first_word = word
            if entity_type == open_type and place in "IE":
                _, first_word, _ = found.pop()
            found.append((entity_type, first_word, word))
            open_type = entity_type if place in "BI" else None
        return found


def find(tags: Iterable[str]) -> Scheme:
    """The whole tag set decides, since S or e-mail may well be a plain tag among others."""
    tags = set(tags)
    marking = tags - {"O", "o"}
    for pattern in (_ANY_PREFIXED, _SUFFIXED, _UNTYPED):
        matches = [match for tag in marking if (match := pattern.fullmatch(tag))]
        begins_or_continues = any(match["place"] in "BIbi" for match in matches)
        fits_all = len(matches) == len(marking)
        fits_most = 2 * len(matches) > len(marking) and pattern is not _UNTYPED  # A head may have an X or a [PAD].
        if (fits_all and pattern is _ANY_PREFIXED) or (begins_or_continues and (fits_all or fits_most)):
            return Scheme(pattern, tuple(sorted(tags - marking)))
    return Scheme(PREFIXED, ("O",) if "O" in tags else ())


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether every tag is outside, or gives a word's place in an entity."""
    tags = set(tags)
    scheme = find(tags)
    return all(tag in scheme.outside or scheme.pattern.fullmatch(tag) for tag in tags)
