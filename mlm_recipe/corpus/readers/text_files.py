"""Documents from plain text and FASTA."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mlm_recipe.corpus.readers.decoding import Span, has_text, joined, read_lines
from mlm_recipe.messages import RecipeError

HEADING = re.compile(r"\s*= [^=].* =\s*")
OTHER_SEPARATOR = "Choose a finer --document_separator."
NOT_A_RESIDUE = re.compile(r"[^A-Z*.\-]")


def find_separator(path: Path, encoding: str | None) -> str:
    if HEADING.fullmatch(next(filter(has_text, read_lines(path, encoding)), "")):
        return "heading"
    runs = itertools.groupby(read_lines(path, encoding), key=has_text)
    blocks = (is_text for is_text, _ in runs if is_text)
    return "blank_line" if len(list(itertools.islice(blocks, 2))) == 2 else "line"


def plain_documents(
    path: Path, encoding: str | None, separator: str, span: Span | None = None
) -> Iterator[str]:
    lines = read_lines(path, encoding, span=span)
    if separator == "line":
        yield from filter(has_text, lines)
    elif separator == "file":
        yield joined(enumerate(lines, start=1), path, OTHER_SEPARATOR)
    elif separator == "heading":
        yield from (
            joined(((n, line) for _, n, line in run), path, OTHER_SEPARATOR) for _, run in _by_heading(lines)
        )
    else:
        runs = itertools.groupby(enumerate(lines, start=1), lambda numbered: has_text(numbered[1]))
        yield from (joined(run, path, OTHER_SEPARATOR) for is_text, run in runs if is_text)


def _by_heading(lines: Iterator[str]) -> Iterator[tuple[int, Iterator[tuple[int, int, str]]]]:
    """As in WikiText, where an article's title stands after a blank line, between single equals signs."""

    def numbered() -> Iterator[tuple[int, int, str]]:
        article, follows_blank = 0, True
        for number, line in enumerate(lines, start=1):
            article += follows_blank and bool(HEADING.fullmatch(line))
            if not (follows_blank := not has_text(line)):
                yield article, number, line.lstrip()

    return itertools.groupby(numbered(), key=lambda each: each[0])


def fasta_documents(path: Path, encoding: str | None) -> Iterator[str]:
    """Each sequence as one line, in capitals: lower case only marks repeats."""

    def residues(number: int, line: str) -> tuple[int, str]:
        letters = "".join(line.split()).upper()
        if odd := NOT_A_RESIDUE.search(letters):
            raise RecipeError(
                f"{path}, line {number}, has {odd[0]!r} in a sequence. Mend it or, if the file is not FASTA, "
                "add --file_format text."
            )
        return number, letters

    lines = (pair for pair in enumerate(read_lines(path, encoding), start=1) if has_text(pair[1]))
    lines = (pair for pair in lines if not pair[1].lstrip().startswith((";", "#")))
    for is_header, run in itertools.groupby(lines, lambda pair: pair[1].lstrip().startswith(">")):
        if is_header:
            yield from ("" for _ in itertools.islice(run, 1, None))  # names with no sequence
        else:
            yield joined(itertools.starmap(residues, run), path)
