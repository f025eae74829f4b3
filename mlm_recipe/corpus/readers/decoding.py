"""Reads a file's text, however it was compressed, encoded and ended."""

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from mlm_recipe.messages import RecipeError

LONGEST_RECORD = 2**28  # characters; the longest human chromosome fits
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bgz", ".bz2", ".xz", ".zst", ".zstd")
# What xopen would misread: text that starts as bzip2 does, and the frame that pzstd puts first.
NOT_BZIP2, PZSTD = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))"), re.compile(rb"[P-_]\*M\x18")
# Bytes that do not decode become a lone surrogate, so that the line they are on can be named.
codecs.register_error("mlm_recipe.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))
SURROGATE = re.compile("[\ud800-\udfff]")
MARKED_ENCODINGS = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}
Span = tuple[int, int]  # of the bytes of a plain file; lines are numbered from its start


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    from xopen import xopen  # only here, so that the package loads in a bare GPU container

    # Reopened without its name, since names mislead and xopen would believe one.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        kind: Any = "zst" if PZSTD.match(head := file.peek()) else None
        with file if NOT_BZIP2.match(head) else xopen(file, "rb", threads=0, format=kind) as stream:
            try:
                yield stream
            except Exception as error:  # each decompressor has errors of its own
                if stream is file or isinstance(error, RecipeError | UnicodeError | MemoryError):
                    raise
                raise RecipeError(
                    f"{path} is incomplete or damaged. Download or compress it again."
                ) from None


def encoding_of(path: Path, encoding: str | None) -> str:
    """A byte-order mark beats what was asked for, since files from several programs may be read together."""
    with open_bytes(path) as stream:
        return MARKED_ENCODINGS.get(json.detect_encoding(stream.read(4)), encoding or "utf-8")


@contextmanager
def _open_span(path: Path, span: Span) -> Iterator[Any]:
    with path.open("rb") as file:
        file.seek(span[0])
        yield io.BytesIO(file.read(span[1] - span[0]))


@contextmanager
def _open_text(
    path: Path, encoding: str | None, span: Span | None = None, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    codec = encoding_of(path, encoding)
    try:
        with (
            _open_span(path, span) if span else open_bytes(path) as stream,
            io.TextIOWrapper(stream, codec, errors="mlm_recipe.mark", newline=newline) as text,
        ):
            yield text
    except UnicodeError as error:
        raise RecipeError(f"{path} is not {codec} text ({error}). Correct --encoding.") from None


def read_head(path: Path, encoding: str | None, size: int = 2**16) -> str:
    """To tell formats apart. Bad bytes are reported when their turn comes."""
    with _open_text(path, encoding) as text:
        return text.read(size).lstrip("\ufeff")


def read_lines(
    path: Path,
    encoding: str | None,
    piece: int | None = None,
    span: Span | None = None,
    newline: str | None = None,
) -> Iterator[str]:
    """With `piece`, a longer line comes in pieces of that size and is never refused."""
    with _open_text(path, encoding, span, newline) as text:
        number, is_whole = 1, True
        while line := text.readline(piece or LONGEST_RECORD + 1):
            if len(line) > LONGEST_RECORD:
                raise too_long(path, number)
            if "\0" in line or (not line.isascii() and SURROGATE.search(line)):
                problem = "has a zero byte, so it is" if "\0" in line else "is"
                raise RecipeError(
                    f"{path}, line {number}, {problem} not {text.encoding} text. Give the file's encoding "
                    "with --encoding, such as cp1252 or utf-16-le, or leave the file out."
                )
            # Joining files leaves marks on later lines too; DOS ends a file with Ctrl-Z.
            yield (line.lstrip("\ufeff") if is_whole else line).rstrip("\x1a")
            is_whole = line.endswith(("\n", "\r"))
            number += is_whole


def too_long(
    path: Path | str, line: int, advice: str = "Split it into smaller ones.", unit: str = "line"
) -> RecipeError:
    return RecipeError(
        f"{path}, {unit} {line}, starts a record of over {LONGEST_RECORD:,} characters. {advice}"
    )


def joined(lines: Iterable[tuple[int, str]], path: Path, advice: str = "Split it into smaller ones.") -> str:
    """Numbered lines as one record, refused as soon as it is too long."""
    text, first = io.StringIO(newline=""), 0
    for number, line in lines:
        first = first or number
        text.write(line)
        if text.tell() > LONGEST_RECORD:
            raise too_long(path, first, advice)
    return text.getvalue()


def has_text(line: str) -> bool:
    return bool(line) and not line.isspace()


def tidy(text: str) -> str:
    """One spelling of a document: composed accents, `\\n` line ends, no space at the ends of lines."""
    lines = text.lstrip("\ufeff").replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    text = "\n".join(line.rstrip() for line in lines).strip()
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half a surrogate pair, which no tokenizer accepts
        text = SURROGATE.sub("\ufffd", text)
    return unicodedata.normalize("NFC", text)
