"""Masking schemes: each chooses the targets of a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, hashed, random_ranks, uniform
from mlm_recipe.config.own_scheme import load_scheme
from mlm_recipe.corpus.boundaries.words import LONGEST_UNIT
from mlm_recipe.messages import RecipeError, summary

UNSCORED = -100  # the label of all but a target
Batch = dict[str, Any]  # of tensors
# The odds of a span of 1, 2, 3, ... words. Under pmi the corpus marks a collocation as one word.
SPAN_ODDS = {"whole_word": [1.0], "pmi": [1.0], "ngram": [6.0, 3.0, 2.0], "span": [0.8**n for n in range(10)]}
LENGTH_BITS = 12


class Targets(NamedTuple):
    """Flat positions. Targets with the same `first` are one unit, and are corrupted alike."""

    at: np.ndarray
    first: np.ndarray


Scheme = Callable[[Sequences, np.ndarray, float], Targets]


def scheme_for(masking: str | Callable[..., Any]) -> Scheme:
    if masking == "token":
        return choose_tokens
    if isinstance(masking, str) and masking in SPAN_ODDS:
        edges = np.cumsum(SPAN_ODDS[masking]) / sum(SPAN_ODDS[masking])
        lengths = np.searchsorted(edges, (np.arange(2**LENGTH_BITS) + 0.5) / 2**LENGTH_BITS) + 1
        return functools.partial(choose_spans, lengths=lengths.astype(np.int32))
    return functools.partial(choose_by_function, function=masking)


def choose_tokens(sequences: Sequences, maskable: np.ndarray, probability: float) -> Targets:
    available = maskable.sum(axis=1, dtype=np.int32)
    at = _draw(maskable, _wanted(available, probability, sequences.keys), sequences.keys)
    return Targets(at, at)


def _wanted(available: np.ndarray, probability: float | np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rounded at random, so that the masked share is unbiased, but at least one."""
    wanted = available * probability + uniform(Purpose.TARGET_COUNT, keys)
    return wanted.astype(np.int64).clip(1, available.clip(1))


def _draw(is_open: np.ndarray, wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Flat positions of `wanted` of each sequence's open places."""
    drawn = random_ranks(hashed(Purpose.TARGET_CHOICE, keys), is_open.shape[1])
    np.putmask(drawn, ~is_open, np.iinfo(np.uint32).max)
    last_drawn = np.sort(drawn, axis=1)[np.arange(len(drawn)), wanted - 1]
    return np.flatnonzero((drawn <= last_drawn[:, None]) & is_open)


def choose_spans(
    sequences: Sequences, maskable: np.ndarray, probability: float, lengths: np.ndarray
) -> Targets:
    """Cuts each sequence's words into spans, then takes a share of the spans whatever their sizes.

    Filling a budget of tokens instead would favour short spans, or overshoot the probability.
    """
    assert sequences.opens_word is not None
    starts, ends = _whole_words(sequences.opens_word, maskable)
    if not len(starts):
        return Targets(starts, starts)
    sequence_edges = np.arange(len(maskable) + 1) * maskable.shape[1]
    first = np.searchsorted(starts, sequence_edges)
    # Words that cannot be targets pass their share on to the rest.
    covered = np.diff(np.append(0, np.cumsum(ends - starts))[first])
    probabilities = probability * maskable.sum(axis=1, dtype=np.int32) / covered.clip(1)
    has_spans = bool(lengths[-1] > 1)
    if has_spans:
        opening = _span_openings(starts, ends, first, probabilities, sequences.keys, lengths)
        starts, ends = starts[opening], ends[np.append(opening[1:], len(ends)) - 1]
        first = np.searchsorted(starts, sequence_edges)
    chosen = _chosen_units(first, probabilities, sequences.keys, apart=has_spans)
    starts, sizes = starts[chosen], ends[chosen] - starts[chosen]
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    firsts = np.repeat(starts, sizes)
    return Targets(firsts + within, firsts)


def _whole_words(opens_word: np.ndarray, maskable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat starts and ends of the words whose pieces may all be targets.

    A word that a sequence's edge cuts runs on into a special token, so it is not among them.
    """
    opens, length = opens_word.copy(), maskable.shape[1]
    opens[:, 0] = True
    while True:
        starts = np.flatnonzero(opens)
        ends = np.append(starts[1:], opens.size)
        if (is_long := ends - starts > LONGEST_UNIT).any():
            opens |= np.repeat(is_long, ends - starts).reshape(opens.shape)
            continue
        is_whole = np.ones(len(starts), dtype=bool)
        is_whole[np.searchsorted(starts, np.flatnonzero(~maskable), side="right") - 1] = False
        starts, ends = starts[is_whole], ends[is_whole]
        words = np.diff(np.searchsorted(starts, np.arange(len(opens) + 1) * length))
        lacking = np.flatnonzero(words == 0)
        if not maskable[lacking].any():
            return starts, ends
        # These sequences hold only parts of words, and must still have a target.
        opens[lacking] |= ~maskable[lacking] | ~np.roll(maskable[lacking], 1, axis=1)


def _span_openings(
    starts: np.ndarray,
    ends: np.ndarray,
    first: np.ndarray,
    probabilities: np.ndarray,
    keys: np.ndarray,
    lengths: np.ndarray,
) -> np.ndarray:
    """The words that open a span. Any gap opens one, so none crosses a document's edge."""
    words = np.diff(first)
    drawn = random_ranks(hashed(Purpose.SPAN_LENGTH, keys), int(words.max())) >> (32 - LENGTH_BITS)
    cuts = np.cumsum(lengths.take(drawn), axis=1, dtype=np.int32)
    opens = np.append(True, starts[1:] != ends[:-1])
    opens[first[:-1][words > 0]] = True
    opens[(cuts + first[:-1, None])[cuts < words[:, None]]] = True
    opening = np.flatnonzero(opens)
    # Where even one span is more than the probability allows, single words are taken.
    is_short = np.diff(np.searchsorted(opening, first)) * probabilities < 1
    return np.flatnonzero(opens | np.repeat(is_short, words)) if is_short.any() else opening


def _chosen_units(first: np.ndarray, probabilities: np.ndarray, keys: np.ndarray, apart: bool) -> np.ndarray:
    """Each of a sequence's units is equally likely. Kept `apart`, spans do not merge into longer ones."""
    units = np.diff(first)
    wanted = _wanted(units, probabilities, keys)
    gap = (2 * wanted <= units) * int(apart)
    is_open = np.arange(units.max()) < (units - gap * wanted)[:, None]
    sequence, place = np.divmod(_draw(is_open, wanted, keys), is_open.shape[1])
    if apart:  # put the gaps in, then turn the sequence so that they favour no place
        earlier = np.arange(len(sequence)) - np.searchsorted(sequence, np.arange(len(units)))[sequence]
        turn = below(units, Purpose.SPAN_TURN, keys)
        place = (place + earlier * gap[sequence] + turn[sequence]) % units[sequence]
    return first[sequence] + place


@dataclass(frozen=True)
class MaskingSequence:
    """What a user's own scheme is given. docs/python.md describes it, so its fields are public."""

    input_ids: np.ndarray
    maskable: np.ndarray
    opens_word: np.ndarray
    rate: float  # the masking probability
    rng: np.random.Generator


def choose_by_function(
    sequences: Sequences, maskable: np.ndarray, probability: float, function: str | Callable[..., Any]
) -> Targets:
    """A name is looked up here, so that a loader's worker need not be sent the function."""
    assert sequences.opens_word is not None
    scheme, chosen = load_scheme(function) if isinstance(function, str) else function, maskable.copy()
    name = getattr(scheme, "__name__", "function")
    for number, key in enumerate(hashed(Purpose.TARGET_CHOICE, sequences.keys).tolist()):
        arrays = (array[number].copy() for array in (sequences.input_ids, maskable, sequences.opens_word))
        try:
            answer = np.asarray(scheme(MaskingSequence(*arrays, probability, np.random.default_rng(key))))  # type: ignore[call-arg]
        except Exception as error:
            raise RecipeError(
                f"The masking scheme {name} raised {type(error).__name__}: {summary(error)}. Correct it."
            ) from error
        if answer.dtype != bool or answer.shape != maskable.shape[1:]:
            raise RecipeError(
                f"The masking scheme {name} must return {maskable.shape[1]} booleans, one for each token of "
                f"the sequence, not {answer.dtype} of shape {answer.shape}."
            )
        chosen[number] &= answer
    at = np.flatnonzero(chosen)
    return Targets(at, at)
