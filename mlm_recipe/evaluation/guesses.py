"""A sentence with one token hidden, and the model's guesses, as a run records it."""

from typing import NamedTuple


class FilledMask(NamedTuple):
    before: str
    answer: str
    after: str
    guesses: list[tuple[str, float]]

    @property
    def text(self) -> str:
        return " ".join(f"{self.before}[MASK]{self.after}".split())

    @property
    def guess_list(self) -> str:
        return ", ".join(f"{word} {probability:.0%}" for word, probability in self.guesses)
