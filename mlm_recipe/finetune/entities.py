"""Reads entities from tags such as B-PER and I-PER."""

from collections.abc import Iterable, Sequence

OUTSIDE, EDGES = "O", ("B-", "I-", "E-", "S-", "L-", "U-")


def marks_entities(tags: Iterable[str]) -> bool:
    return all(tag == OUTSIDE or tag.startswith(EDGES) for tag in set(tags))


def entities(sentences: Sequence[Sequence[str]]) -> set[tuple[int, int, int, str]]:
    """As the CoNLL scorer reads them: a stray inside tag opens an entity."""
    found = set()
    for number, tags in enumerate(sentences):
        start, before = 0, OUTSIDE
        for at, tag in enumerate([*tags, OUTSIDE]):
            if before == OUTSIDE or tag[0] in "BSUO" or before[0] in "ESLU" or tag[2:] != before[2:]:
                if before != OUTSIDE:
                    found.add((number, start, at, before[2:]))
                start = at
            before = tag
    return found
