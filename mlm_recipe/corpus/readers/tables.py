"""Records from CSV and TSV, as spreadsheets and scripts save them. Every cell is text, `NA` too."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm_recipe.corpus.readers import decoding
from mlm_recipe.corpus.readers.decoding import has_text, read_head, read_lines
from mlm_recipe.corpus.readers.records import BadRecord, Numbered, is_prose, named_column, plain_name
from mlm_recipe.messages import RecipeError

DELIMITERS, NO_DELIMITER = ",;\t|", "\x1f"
SAMPLED_ROWS, SAMPLED_CHARACTERS = 200, 2**20


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    skipped_rows: int  # titles and the header


def _reader(lines: Any, delimiter: str, skipinitialspace: bool = True, **settings: Any) -> Any:
    csv.field_size_limit(decoding.LONGEST_RECORD)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=skipinitialspace, **settings)


def _filled(row: list[str]) -> int:
    """The row's width without the empty cells that a spreadsheet leaves on the right."""
    return max((at + 1 for at, cell in enumerate(row) if has_text(cell)), default=0)


def _sample(head: str, delimiter: str) -> list[list[str]]:
    is_cut = len(head) >= SAMPLED_CHARACTERS - 1
    quoting = _quoting(io.StringIO(head), delimiter, is_cut)
    rows = list(itertools.islice(_reader(io.StringIO(head), delimiter, quoting=quoting), SAMPLED_ROWS))
    return rows[:-1] if is_cut and len(rows) > 1 else rows


def _could_be_header(row: list[str]) -> bool:
    is_value = re.compile(r"[-+\d.,:/ ]+|.*[.!?。]")
    return not any(is_prose(cell) or is_value.fullmatch(cell.strip()) for cell in row)


def named_layout(head: str, columns: Sequence[str]) -> Layout | None:
    """From the first row that names one of `columns`. Rows above it are a title."""
    stated = re.match(r'"?sep=(.)"?\n', head, re.IGNORECASE)
    samples = {delimiter: _sample(head, delimiter) for delimiter in (stated[1] if stated else DELIMITERS)}
    for column in columns:
        found = [
            Layout(delimiter if len(row) > 1 else NO_DELIMITER, [name.strip() for name in row], at + 1)
            for delimiter, rows in samples.items()
            for at, row in enumerate(rows[:30])
            if named_column(row, [column]) is not None and (at == 0 or _could_be_header(row))
            # Under a title, a header is as wide as any row above it, and those hold no table of their own.
            if sum(_filled(above) >= max(2, _filled(row)) for above in rows[:at]) <= (at > 1) * 3
            # In one column, a word below several sentences is one more of them.
            if _filled(row) > 1 or sum(map(bool, map(_filled, rows[:at]))) <= 1 or not _filled(rows[at - 1])
        ]
        if found:
            return max(found, key=lambda layout: (len(layout.names), -layout.skipped_rows))
    return None


def _guessed_layout(head: str) -> Layout:
    """The delimiter that most rows agree on. With no header, columns are numbered from 1."""
    best = (0.8, 1, NO_DELIMITER)
    for delimiter in DELIMITERS:
        widths = Counter(len(row) for row in _sample(head, delimiter) if _filled(row))
        for width, agreeing in widths.most_common(1):
            if width > 1:  # one row may be a title
                best = max(
                    best, (min(1.0, agreeing / (widths.total() - (widths.total() > 2))), width, delimiter)
                )
    _, width, delimiter = best
    rows = _sample(head, delimiter)
    # The first full row. An index column may have no name, so the first cell does not count.
    fullness = [sum(map(has_text, row[width > 1 :])) * (len(row) == width) for row in rows]
    first = fullness.index(max(fullness)) if rows else 0
    if (
        rows
        and _could_be_header(rows[first])
        and (width > 1 == len(rows) or not all(map(_could_be_header, rows)))
    ):
        return Layout(delimiter, [name.strip() for name in rows[first]], first + 1)
    return Layout(delimiter, [""] * width, 0)


def _quoting(lines: Iterable[str], delimiter: str, is_cut: bool = False) -> Any:
    """Scripts often write tabs, or one column, with no quoting at all. Then a quote is only text."""
    if delimiter not in ("\t", NO_DELIMITER):
        return csv.QUOTE_MINIMAL
    try:
        if any(map(_joins_rows, _reader(lines, delimiter, strict=True))):
            return csv.QUOTE_NONE
    except csv.Error as error:
        if not (is_cut and "end of data" in str(error)):
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _joins_rows(row: list[str]) -> bool:
    """Two stray quotes make one cell of the lines between them, each of which is a whole row by itself."""
    lines = [line for line in "\t".join(row).split("\n") if line.strip()]
    return len(row) > 1 and len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _may_be_sentences(head: str, layout: Layout) -> bool:
    """Every comma has a space after it, and what comes before is neither a number nor a label that recurs."""
    if layout.delimiter != "," or layout.skipped_rows or re.search(r',[^ ]|^"', head, re.MULTILINE):
        return False
    firsts = [row[0] for row in _sample(head, ",") if row]
    return len(set(firsts)) > len(firsts) / 2 and not all(re.search(r"\d", cell) for cell in firsts)


def _numbered_twins(names: list[str]) -> list[str]:
    """As pandas names them, so that no column hides another."""
    earlier = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name}.{times}" if times else name for name, times in zip(names, earlier, strict=True)]


def table_records(
    path: Path, encoding: str | None, columns: Sequence[str], is_whole: bool = False
) -> Iterator[Numbered]:
    """A `whole` table has every cell of a short row, and a row for each blank line if it has one column."""
    head = read_head(path, encoding, SAMPLED_CHARACTERS).replace("\0", "")
    layout = named_layout(head, columns) or _guessed_layout(head)
    if "1" in columns and len(layout.names) == 1 and layout.names != ["1"]:
        layout = Layout(layout.delimiter, [""], 0)  # the user says that its first line is no header
    if _may_be_sentences(head, layout) and not any(map(str.isdecimal, columns)):
        raise RecipeError(
            f"{path} has no header, and its commas may be punctuation. If each line is one text, name the "
            "file .txt or, to pretrain, set --file_format text. Otherwise give --text_column a column's "
            "number."
        )
    names = [name or str(number) for number, name in enumerate(layout.names, start=1)]
    wanted = named_column(names, columns)
    if wanted is not None and (twins := [plain_name(name) for name in names].count(plain_name(wanted))) > 1:
        raise RecipeError(f"{path} has {twins} columns named '{wanted}'. Rename all but the one to read.")
    # Spans count every character of a text, so a whole table keeps its line ends and unpadded spaces.
    is_padded = re.search(rf'{re.escape(layout.delimiter)} +"?{re.escape(layout.names[-1])}', head)
    rows = _reader(
        read_lines(path, encoding, newline="" if is_whole else None),
        layout.delimiter,
        skipinitialspace=not is_whole or bool(is_padded),
        quoting=_quoting(read_lines(path, encoding), layout.delimiter),
        strict=True,
    )
    names = _numbered_twins(names)
    blank = dict.fromkeys(names)
    for number in itertools.count():
        line = rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                raise decoding.too_long(path, line, "Check that its quotes are closed.") from None
            if number >= layout.skipped_rows:
                yield line, BadRecord("has a quote that is not closed, or not doubled inside a quoted cell")
            continue
        # Joined exports repeat their header. In one column, that may be a text like any other.
        is_header = layout.skipped_rows and [cell.strip() for cell in row] == layout.names
        if number < layout.skipped_rows or (is_header and not (is_whole and len(names) == 1)):
            continue
        if _filled(row) > len(names):
            yield line, BadRecord(f"has {len(row)} cells under {len(names)} columns; a cell may need quotes")
        elif row == ["```"]:  # the end of a table that was copied from a page
            continue
        elif _filled(row):
            yield line, (blank if is_whole else {}) | dict(zip(names, row, strict=False))
        elif len(row) > is_whole or (is_whole and len(names) == 1):
            yield line, blank
