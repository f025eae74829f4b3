"""What a column of labels means: the kind of task, the marks for no label, and each label's value."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mlm_recipe.corpus.readers.records import named_column
from mlm_recipe.messages import RecipeError

MOST_NUMBERED_CLASSES = 200
LIST_COLUMNS = ("labels", "tags", "classes", "categories", "topics")
SCALE_COLUMNS = ("score", "rating", "similarity")
Label = str | tuple[str, ...]  # a cell, or the list that a record has for one text


def number_in(label: Label) -> float | None:
    """Also as a spreadsheet writes it, with a decimal comma."""
    if not isinstance(label, str):
        return None
    try:
        value = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", label.replace("\u2212", "-")))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_minus_one_a_label(trained: Sequence[Label]) -> bool:
    """-1 usually marks no label. It is one beside other negative labels, or beside 1 alone."""
    numbers = {number for number in map(number_in, set(trained)) if number is not None}
    return numbers == {-1, 1} or any(number < 0 for number in numbers - {-1})


def task_kind(asked: str, is_tagged: bool, labels: Sequence[Label], column: str) -> str:
    if asked != "auto" and (asked == "tagging") != is_tagged:
        raise RecipeError(
            f"task {asked} does not suit these examples: tagging, and only that, has lists of words."
        )
    if is_tagged:
        return "tagging"
    cells = [label for label in labels if isinstance(label, str)]
    if asked != "auto":
        return asked
    if len(cells) < len(labels) or _holds_lists(cells, column):
        return "multi_label"
    numbers = [number_in(cell) for cell in cells]
    known = {number for number in numbers if number is not None}
    is_scale = len(known) > MOST_NUMBERED_CLASSES or not all(number.is_integer() for number in known)
    return "regression" if is_scale and numbers.count(None) < len(numbers) / 2 else "classification"


def _holds_lists(cells: Sequence[str], column: str) -> bool:
    """A comma parts two labels, or is a decimal comma, or belongs to one label's name."""
    distinct = set(cells)
    joined = sorted(cell for cell in distinct if "," in cell)
    if not joined or named_column([column], SCALE_COLUMNS):
        return False
    if named_column([column], LIST_COLUMNS):
        return True
    if all(number_in(cell) is not None for cell in joined):
        raise RecipeError(
            f"'{joined[0]}' in '{column}' may be two labels or one number. Set --task multi_label or "
            "--task regression."
        )
    return sum(all(part in distinct for part in _parts(cell)) for cell in joined) > len(joined) / 2


def _parts(label: Label) -> list[str]:
    return [part.strip() for part in (label.split(",") if isinstance(label, str) else label) if part.strip()]


def are_flags(labels: Sequence[Label]) -> bool:
    """Lists such as [0, 1, 1], with a place for each class. A list of classes would repeat none."""
    lists = [_parts(label) for label in set(labels)]
    return (
        len({len(parts) for parts in lists}) == 1
        and len(lists[0]) > 1
        and all(number_in(part) in (0, 1) for parts in lists for part in parts)
    )


def label_value(label: Label, kind: str, column: str, names: Sequence[str] | None, is_flags: bool) -> Any:
    """A number, a class's name, or the sorted names of several."""
    if kind == "multi_label":
        parts = _parts(label)
        if is_flags:
            parts = [str(place) for place, flag in enumerate(parts) if number_in(flag)]
        return tuple(sorted({label_value(part, "classification", column, names, False) for part in parts}))
    if not isinstance(label, str):
        raise RecipeError(f"'{column}' holds lists of labels. Set --task multi_label.")
    number = number_in(label)
    if kind == "regression":
        if number is None:
            raise RecipeError(
                f"'{label}' in '{column}' is not a number. Mend it, or set --task classification."
            )
        return number
    if names:
        if number is None or not number.is_integer() or not 0 <= number < len(names):
            raise RecipeError(
                f"'{label}' in '{column}' is not a number from 0 to {len(names) - 1}. Give --label_names a "
                "name for each number, in order."
            )
        return names[int(number)]
    if kind == "tagging":
        return label
    return label if number is None or "," in label else f"{number:.15g}"


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each class in lower case, the way in which it is most often written."""
    return {name.casefold(): name for name, _ in reversed(Counter(names).most_common())}
