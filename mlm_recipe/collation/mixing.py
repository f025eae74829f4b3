"""Interleaves the sequences of several corpora by weight."""

from collections.abc import Sequence

import numpy as np

from mlm_recipe.collation.packing import Sequences, concatenated
from mlm_recipe.collation.sampler import Stream

PERIOD = 100_000  # sequences after which the order of turns repeats; weights are kept to one in this many


class MixedStream:
    """The corpora take evenly spread turns, and each goes through its own epochs at its own pace."""

    def __init__(self, streams: Sequence[Stream], weights: Sequence[float]) -> None:
        self.streams = streams
        quotas = [max(1, round(weight * PERIOD)) for weight in weights]
        times = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in quotas])
        self.turns = np.repeat(np.arange(len(streams)), quotas)[np.argsort(times, kind="stable")]
        self.places = [np.flatnonzero(self.turns == number) for number in range(len(streams))]
        self.size = sum(map(len, streams))
        self.tokens = round(
            self.size * sum(w * s.tokens / len(s) for w, s in zip(weights, streams, strict=True))
        )

    def __len__(self) -> int:
        return self.size

    def _shares(self, positions: range) -> list[tuple[Stream, range]]:
        def turns_before(position: int, places: np.ndarray) -> int:
            periods, rest = divmod(position, len(self.turns))
            return periods * len(places) + int(np.searchsorted(places, rest))

        return [
            (stream, range(turns_before(positions.start, places), turns_before(positions.stop, places)))
            for stream, places in zip(self.streams, self.places, strict=True)
        ]

    def advance(self, positions: range) -> None:
        for stream, share in self._shares(positions):
            stream.advance(share)

    def read(self, positions: range) -> Sequences:
        turns = self.turns[np.arange(positions.start, positions.stop) % len(self.turns)]
        order = np.argsort(np.argsort(turns, kind="stable"))
        return concatenated([stream.read(share) for stream, share in self._shares(positions) if share], order)
