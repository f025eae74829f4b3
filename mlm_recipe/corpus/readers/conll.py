"""Tagged sentences from CoNLL and CoNLL-U."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mlm_recipe.corpus.readers.decoding import has_text, read_head, read_lines
from mlm_recipe.messages import RecipeError

CONLL_SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio")
CONLLU_COLUMNS = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_LINE = re.compile(r"^\d+(\t[^\t\n]*){9}$", re.MULTILINE)


def has_entity_tags(head: str) -> bool:
    """Whether every line is a word that ends in O or a tag such as B-PER, as no prose or table's does."""
    lines = [line.strip() for line in head.rpartition("\n")[0].split("\n")]
    tags = [_cells(line)[-1] for line in lines if line and not line.startswith("#")]
    return "" in lines and "O" in tags and all(re.fullmatch(r"O|[BIESLU]-\S+", tag) for tag in tags)


def conll_documents(path: Path, encoding: str | None) -> Iterator[str]:
    """Each sentence's words."""
    return (" ".join(columns["tokens"]) for _, columns in tagged_sentences(path, encoding))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line else line.split()


def _numbered_rows(head: str) -> list[list[str]]:
    """The head's rows, if each sentence counts its words from 1 before the word and its tags."""
    whole = head.rpartition("\n")[0]
    blocks = [
        [_cells(line) for line in lines if not line.startswith(("#", "-DOCSTART-"))]
        for is_text, lines in itertools.groupby(whole.split("\n"), has_text)
        if is_text
    ]
    is_counted = all(
        len(row) > 2 and row[0] == str(number) for rows in blocks for number, row in enumerate(rows, 1)
    )
    return list(itertools.chain(*blocks)) if is_counted else []


def tagged_sentences(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, list[str]]]]:
    head, width = read_head(path, encoding), 0
    is_universal, numbered = bool(CONLLU_LINE.search(head)), _numbered_rows(head)
    # Where a word can open a line, so can the word '#'.
    comment = (
        "#" if is_universal or numbered else r"# ([^\t]*$|id )" if "\t" in head else r"# (\S+.* = |id \S+ )"
    )
    # In numbered files, what follows the entities is nested entities or an annotator's name.
    tags = min((at for row in numbered for at, cell in enumerate(row[2:], 2) if cell[:2] == "B-"), default=-1)
    for is_text, run in itertools.groupby(
        enumerate(read_lines(path, encoding), 1), lambda pair: has_text(pair[1])
    ):
        rows, first = [], 0
        for number, line in run if is_text else ():
            if line.startswith("-DOCSTART-") or re.match(comment, line):
                continue
            cells = _cells(line)
            if is_universal and not cells[0].isdecimal():
                continue  # a token of several words, or a word that is not in the text
            width, first = width or len(cells), first or number
            if len(cells) != (len(CONLLU_COLUMNS) if is_universal else width):
                raise RecipeError(
                    f"{path}, line {number}, is read as CoNLL, but does not have a word and its tags in as "
                    "many columns as the other lines. Mend it, or name a table .csv or .tsv."
                )
            rows.append(cells)
        if not rows:
            continue
        columns = [list(column) for column in zip(*rows, strict=True)]
        if is_universal:
            yield first, dict(zip(CONLLU_COLUMNS, columns, strict=True))
        else:
            names = [str(number) for number in range(1, width + 1)]
            names[bool(numbered)] = "tokens"
            yield (
                first,
                dict(zip(names, columns, strict=True)) | ({"tags": columns[tags]} if width > 1 else {}),
            )
