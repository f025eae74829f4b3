"""How the package talks to its user: one logger, and one error for input that cannot work."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("mlm_recipe")


class RecipeError(ValueError):
    """Input that cannot work. The message names the cause and the fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    near = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def summary(error: BaseException) -> str:
    """Another library's error, on one short line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text[:300].rstrip(".")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
