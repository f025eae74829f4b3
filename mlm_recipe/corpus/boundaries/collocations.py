"""Finds the runs of words that a corpus uses as one unit (PMI masking, Levine et al. 2021).

A run's score is the log of how much likelier it is than its likeliest split into independent parts.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from mlm_recipe.corpus.store import TokenSpan, TokenStore, run_hashes, run_starts

LONGEST, LEAST_COUNT, LEAST_SCORE = 5, 5, 1.0
BLOCK, MOST_TOKENS = 1_000_000, 500_000_000
MOST_COUNTERS = 2_000_000  # for each length; with BLOCK, this bounds the memory


class Collocations:
    """`tables[n]` holds the sorted keys of the frequent runs of n + 1 words.

    A word's key is a hash. A run's is made of its first words' place in the table before, and its
    last word's. Each length takes one pass, and counts only runs whose parts are frequent.
    """

    def __init__(self, store: TokenStore, is_wordlike: np.ndarray) -> None:
        self.is_wordlike = is_wordlike
        self.tables: list[np.ndarray] = []
        counts = []
        for _ in range(LONGEST):
            keys = (self._walk(span)[1] for span in store.spans(BLOCK, MOST_TOKENS))
            table, seen = _frequent(found[found >= 0] for found in keys)
            self.tables.append(table)
            counts.append(seen)
        words = sum(int(span.opens_word.sum()) for span in store.spans(BLOCK, MOST_TOKENS))
        self.ranks = [_ranked(scores) for scores in self._scores([np.log(n / words) for n in counts])]

    def __len__(self) -> int:
        return sum(int(np.count_nonzero(ranks)) for ranks in self.ranks)

    def _walk(self, span: TokenSpan) -> tuple[list[np.ndarray], np.ndarray]:
        """For the run that starts at each word: its place in each table, and its key for the next one."""
        starts = run_starts(span.opens_word)
        is_word = np.logical_or.reduceat(self.is_wordlike[span.ids], starts)
        keys = np.where(is_word, run_hashes(span.ids, starts), -1)
        places: list[np.ndarray] = []
        for size, table in enumerate(self.tables, start=1):
            places.append(place := _find(table, keys))
            can_grow = (place[:-1] >= 0) & (place[1:] >= 0) & ~span.opens_sentence[starts[size:]]
            keys = np.where(can_grow, place[:-1] * len(self.tables[0]) + places[0][size:], -1)
        return places, keys

    def _scores(self, log_probabilities: list[np.ndarray]) -> Iterator[np.ndarray]:
        words = max(1, len(self.tables[0]))
        best = log_probabilities[:1]  # of each run, whole or split
        # Each run's place without its last word, and without its first.
        heads, tails = [np.zeros(0, dtype=np.int64)], [np.zeros(0, dtype=np.int64)]
        yield np.zeros(0)
        for n in range(1, LONGEST):
            head, last = np.divmod(self.tables[n], words)
            heads.append(head)
            tails.append(last if n == 1 else _find(self.tables[n - 1], tails[n - 1][head] * words + last))
            left, right = [head], [tails[n]]
            for shorter in range(n - 1, 0, -1):
                left.insert(0, heads[shorter][left[0]])
                right.insert(0, tails[shorter][right[0]])
            splits = [best[k][left[k]] + best[n - 1 - k][right[n - 1 - k]] for k in range(n)]
            best.append(np.maximum(log_probabilities[n], split := np.max(splits, axis=0)))
            yield log_probabilities[n] - split

    def unit_starts(self, span: TokenSpan) -> np.ndarray:
        """`opens_word`, with each collocation as one word. In an overlap the longer or stronger wins."""
        starts, places = run_starts(span.opens_word), self._walk(span)[0]
        is_taken, opens = np.zeros(len(starts), dtype=bool), span.opens_word.copy()
        for n in range(LONGEST - 1, 0, -1):
            ranks = np.append(self.ranks[n], 0)[places[n]]
            found = np.flatnonzero(ranks)
            # In a repeated word every run ties, and those that tile it go first.
            strength = ranks[found] * (n + 1) + found % (n + 1)
            while len(found):
                is_free = ~is_taken[found[:, None] + np.arange(n + 1)].any(1)
                found, strength = found[is_free], strength[is_free]
                wins = np.ones(len(found), dtype=bool)
                for apart in range(1, n + 1):
                    overlaps = found[apart:] - found[:-apart] <= n
                    wins[apart:] &= ~overlaps | (strength[apart:] > strength[:-apart])
                    wins[:-apart] &= ~overlaps | (strength[:-apart] >= strength[apart:])
                members = found[wins, None] + np.arange(n + 1)
                is_taken[members], opens[starts[members[:, 1:]]] = True, False
        return opens


def _find(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's place in the table, or -1. A key of -1 is none."""
    places, asked = np.full(len(keys), -1), np.flatnonzero(keys >= 0)
    at = np.searchsorted(table, keys[asked])
    places[asked] = np.where(np.append(table, -1)[at] == keys[asked], at, -1)
    return places


def _frequent(blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Sorted keys and their counts. When the counters run out, the rarest keys so far lose theirs."""
    table, counts = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64)
    for block in blocks:
        keys, seen = np.unique(block, return_counts=True)
        places = _find(table, keys)
        is_new = places < 0
        counts[places[~is_new]] += seen[~is_new]
        at = np.searchsorted(table, keys[is_new])
        table, counts = np.insert(table, at, keys[is_new]), np.insert(counts, at, seen[is_new])
        if len(table) > MOST_COUNTERS:
            is_kept = counts > np.partition(counts, -MOST_COUNTERS)[-MOST_COUNTERS]
            table, counts = table[is_kept], counts[is_kept]
    return table[counts >= LEAST_COUNT], counts[counts >= LEAST_COUNT]


def _ranked(scores: np.ndarray) -> np.ndarray:
    """From 1 up for the better half of one length's runs, and 0 for those that are no collocation."""
    if not len(scores):
        return np.zeros(0, dtype=np.int64)
    ranks = np.argsort(np.argsort(scores, kind="stable")) + 1
    return np.where(scores >= max(LEAST_SCORE, np.median(scores)), ranks, 0)
