"""Reads a file's lines, however it was compressed, encoded and ended."""

import codecs
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from mlm_recipe.messages import RecipeError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that do not decode become a lone surrogate, so that the line they are on can be named.
codecs.register_error("mlm_recipe.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))
SURROGATE = re.compile("[\ud800-\udfff]")


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    try:
        with _open(path) as stream:
            head = stream.read(4)
            stream.seek(0)
            marked = (name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark))
            codec = next(marked, encoding or "utf-8")
            with io.TextIOWrapper(stream, codec, errors="mlm_recipe.mark") as lines:
                for number, line in enumerate(lines, start=1):
                    if "\0" in line or (not line.isascii() and SURROGATE.search(line)):
                        raise RecipeError(
                            f"{path}, line {number}, is not {codec} text. Give the file's encoding with "
                            "--encoding, such as cp1252 or utf-16-le, or leave the file out."
                        )
                    # Joining files leaves marks on later lines too; DOS ends a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise RecipeError(f"{path} is incomplete or damaged. Download or compress it again.") from None
    except UnicodeError as error:
        raise RecipeError(f"{path} is not {encoding} text ({error}). Correct --encoding.") from None


def tidy(text: str) -> str:
    """One spelling of a document: composed accents, `\\n` line ends, no space at the ends of lines."""
    lines = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    text = "\n".join(line.rstrip() for line in lines).strip()
    if text.isascii():
        return text
    # JSON can spell half a surrogate pair, which no tokenizer accepts.
    return unicodedata.normalize("NFC", SURROGATE.sub("\ufffd", text))


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as stream:
        is_gzip = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")
