"""Whole records, for labelled tasks: from the record formats, CoNLL and CoNLL-U."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlm_recipe.corpus.readers.decoding import has_text, read_head, read_lines
from mlm_recipe.corpus.readers.formats import RECORD_READERS, detect_format, format_suffix
from mlm_recipe.corpus.readers.records import BadRecord
from mlm_recipe.messages import RecipeError

CONLL_SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio")
CONLLU_COLUMNS = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_LINE = re.compile(r"^\d+(\t[^\t\n]*){9}$", re.MULTILINE)
Records = Iterator[tuple[int, Mapping[str, Any]]]


def read_records(path: Path, encoding: str | None, columns: Sequence[str]) -> Records:
    """Each with its line. `columns` are names that a header may hold. A tagged sentence has lists."""
    kind = detect_format(path, encoding, columns)
    if (
        format_suffix(path) in CONLL_SUFFIXES
        or kind not in RECORD_READERS
        or _is_tagged(path, encoding, kind)
    ):
        yield from _sentences(path, encoding)
        return
    # A Parquet reader keeps only the first of the columns if it finds it, and here all are wanted.
    for line, record in RECORD_READERS[kind](path, encoding, [] if kind in ("parquet", "arrow") else columns):
        if isinstance(record, BadRecord):
            raise RecipeError(f"{path}, line {line}, {record}. Mend it.")
        if any(value not in (None, "") for value in record.values()):
            yield line, record


def _is_tagged(path: Path, encoding: str | None, kind: str) -> bool:
    """A .tsv with one word a line, and blank lines between sentences."""
    if kind != "csv" or format_suffix(path) == ".csv":
        return False
    head = read_head(path, encoding, 4096).strip()
    return "\n\n" in head and not any(" " in line.strip() for line in head.splitlines())


def _sentences(path: Path, encoding: str | None) -> Records:
    is_universal, width = bool(CONLLU_LINE.search(read_head(path, encoding))), 0
    for is_text, run in itertools.groupby(
        enumerate(read_lines(path, encoding), 1), lambda pair: has_text(pair[1])
    ):
        rows, first = [], 0
        for number, line in run if is_text else ():
            if line.startswith("-DOCSTART-") or re.match("#" if is_universal else r"# \S+.* = ", line):
                continue
            cells = [cell.strip() for cell in line.strip().split("\t")] if "\t" in line else line.split()
            if is_universal and not cells[0].isdecimal():
                continue  # a token of several words, or a word that is not in the text
            width, first = width or len(cells), first or number
            if len(cells) != (len(CONLLU_COLUMNS) if is_universal else max(2, width)):
                raise RecipeError(
                    f"{path}, line {number}, is read as CoNLL, but does not have a word and its tags in as "
                    "many columns as the other lines. Mend it, or name a table .csv or .tsv."
                )
            rows.append(cells)
        if rows:
            columns = [list(column) for column in zip(*rows, strict=True)]
            names = CONLLU_COLUMNS if is_universal else ("tokens", *map(str, range(2, width + 1)))
            yield (
                first,
                dict(zip(names, columns, strict=True)) | ({} if is_universal else {"tags": columns[-1]}),
            )
