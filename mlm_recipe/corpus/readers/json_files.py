"""Records from JSON Lines, and from JSON as programs export it."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlm_recipe.corpus.readers import decoding
from mlm_recipe.corpus.readers.decoding import Span, has_text, read_head, read_lines
from mlm_recipe.corpus.readers.records import (
    SAMPLED_RECORDS,
    WORD_COLUMNS,
    BadRecord,
    Numbered,
    is_prose,
    named_column,
)
from mlm_recipe.messages import RecipeError

DEEPEST_NESTING, DESCRIPTION_SHARE = 200, 0.2
TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"
DECODER, PIECE = json.JSONDecoder(strict=False), 2**16
# A line that is a whole array of cells. One that opens with an object is a page of records.
ARRAY_RECORD = re.compile(r"\[(?!\s*\{).*\],?")
BETWEEN_VALUES = re.compile(r"[\s,]*")


def json_records(
    path: Path, encoding: str | None, columns: Sequence[str], span: Span | None = None
) -> Iterator[Numbered]:
    """`columns` are the names that the text may have."""
    values = (
        _multiline_values(path, encoding)
        if is_multiline(path, encoding)
        else _line_values(path, encoding, span)
    )
    first = list(itertools.islice(values, 2))
    if not span and len(first) == 1 and isinstance(first[0][1], dict):
        first = [(first[0][0], item) for item in _unwrapped(first[0][1], columns)]
    first += itertools.islice(values, SAMPLED_RECORDS if first and isinstance(first[0][1], list) else 0)
    names = _names_in_arrays([value for _, value in first if isinstance(value, list)], columns)
    for line, value in itertools.chain(first, values):
        if value is None or isinstance(value, str):
            yield line, {columns[0]: value}
        elif isinstance(value, list) and names and len(value) == len(names):
            yield line, dict(zip(names, value, strict=True))
        elif isinstance(value, dict | BadRecord):
            yield line, value
        else:
            yield line, BadRecord('is not a JSON object, such as {"text": "..."}')


def _names_in_arrays(rows: list[list[Any]], columns: Sequence[str]) -> list[str]:
    """Returns the columns of records that are arrays: numbers, as in a table with no header.

    Where labels are wanted, a text with no second text after it is followed by its label, as in spaCy.
    """
    if not rows:
        return []
    has_second_text = any(isinstance(cell, str) and is_prose(cell) for row in rows for cell in row[1:])
    is_labelled = len(rows[0]) == 2 and "label" in columns[1:] and not columns[0].isdecimal()
    if is_labelled and not has_second_text:
        return [columns[0], "label"]
    return [str(number) for number in range(1, len(rows[0]) + 1)]


def is_multiline(path: Path, encoding: str | None) -> bool:
    """Returns whether the file is an array of records, or has objects that take several lines."""
    first, _, rest = read_head(path, encoding).lstrip().partition("\n")
    if ARRAY_RECORD.fullmatch(first.rstrip()) and rest.lstrip().startswith("["):
        return False
    is_open = first.startswith("{") and not first.rstrip().endswith(("}", "},"))
    return first.startswith("[") or (is_open and (first.rstrip()[-1] in "{[" or rest.lstrip()[:1] == '"'))


def _is_too_deep(text: str, value: Any) -> bool:
    if text.count("[") + text.count("{") <= DEEPEST_NESTING:
        return False
    level = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


def _line_values(path: Path, encoding: str | None, span: Span | None) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding, span=span), start=1):
        if not has_text(line):
            continue
        try:
            value = DECODER.decode(line.strip().removesuffix(","))
            yield number, BadRecord(TOO_DEEP) if _is_too_deep(line, value) else value
        except RecursionError:
            yield number, BadRecord(TOO_DEEP)
        except ValueError:
            yield number, BadRecord('is not one whole JSON object, such as {"text": "..."}')


def _multiline_values(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """An array's items or a file's values, one at a time, so that the file need not fit in memory.

    `ijson` would refuse the NaN that Python writes and a bare tab in a string, and could name no line.
    """
    pieces, text, at, line, in_array = read_lines(path, encoding, PIECE), "", 0, 1, False

    has_bare_cells = False

    def read_more() -> bool:
        nonlocal text, at
        more, size = [text[at:]], 0
        if len(more[0]) > decoding.LONGEST_RECORD:
            raise decoding.too_long(path, line, "Save the records as a JSON array or as JSON Lines.")
        for piece in pieces:  # as much again as is held, so that a long record is parsed only a few times
            more.append(piece)
            if (size := size + len(piece)) >= max(PIECE, len(more[0])):
                break
        text, at = "".join(more), 0
        return size > 0

    def refusal(problem: str, lines_on: int = 0) -> RecipeError:
        return RecipeError(
            f"{path}, line {line + lines_on}, {problem}. Mend it, or save it as JSON Lines, in which "
            "--skip_bad_records can skip a record."
        )

    while True:
        start = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not read_more():
                break
        elif text[at] == ("]" if in_array else "["):
            if has_bare_cells and not in_array:
                raise RecipeError(
                    f"{path}, line {line}, opens a second array of strings, so it is unclear whether an "
                    'array is one record or several. Save each record as an object, such as {"text": "..."}.'
                )
            in_array, at = not in_array, at + 1
        else:
            try:
                value, end = DECODER.raw_decode(text, at)
            except RecursionError:
                raise refusal(TOO_DEEP) from None
            except ValueError as error:
                place = getattr(error, "pos", at)
                lines_on, is_cut = text.count("\n", at, place), len(text) - place < 16
                if not ((is_cut or "Unterminated" in str(error)) and read_more()):
                    raise refusal("is not valid JSON, or the file is incomplete", lines_on) from None
                continue
            if _is_too_deep(text[at:end], value):
                raise refusal(TOO_DEEP)
            has_bare_cells |= in_array and isinstance(value, str)
            yield line, value
            line, at = line + text.count("\n", at, end), end
    if in_array:
        raise refusal("ends inside the array, so the file is incomplete")


def _by_column(whole: dict[str, Any], column: str | None) -> list[dict[str, Any]] | None:
    """The records of a table that is saved column by column, as `DataFrame.to_json()` does."""
    tables = {
        name: dict(enumerate(value)) if isinstance(value, list) else value
        for name, value in whole.items()
        if isinstance(value, list | dict)
    }
    first = next(iter(whole.values()), None)
    if len(tables) == len(whole) and isinstance(first, dict) and first and all(map(str.isdecimal, first)):
        rows = {row: None for cells in tables.values() for row in cells}
    elif column in tables and named_column(whole, WORD_COLUMNS) is None:  # as one sentence has
        rows = tables[str(column)]
        if not all(isinstance(cell, str | None) for cell in rows.values()):
            return None
    else:
        return None
    return [{name: cells[row] for name, cells in tables.items() if row in cells} for row in rows]


def _unwrapped(whole: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    """The records in a file that is one object: under some key, column by column, or by id."""
    if (records := _by_column(whole, column := named_column(whole, columns))) is not None:
        return records
    if column is not None and isinstance(whole[column], list) and named_column(whole, WORD_COLUMNS) is None:
        return list(whole[column])
    if named_column(whole, [*columns, *(name.partition(".")[0] for name in columns)]) is not None:
        return [whole]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        return [
            dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"]
        ]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    lists = [value for value in lists if isinstance(value[0], dict)] or lists
    prose = max(
        (len(value) for value in whole.values() if isinstance(value, str) and is_prose(value)), default=0
    )
    if len(lists) == 1:
        # A list beside an article holds its tags or its comments. Beside a mere description, it holds the
        # records.
        is_beside_article = prose > DESCRIPTION_SHARE * len(json.dumps(lists[0], ensure_ascii=False))
        is_named = len(columns) == 1 and isinstance(lists[0][0], dict) and named_column(lists[0][0], columns)
        return [whole] if is_beside_article and not is_named else lists[0]
    return list(whole.values()) if whole and all(isinstance(v, dict) for v in whole.values()) else [whole]
