"""Keeps corpus text from acting on the terminal."""


def printable(text: str) -> str:
    """Corpus text with its control characters spelt out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: list[list[str]]) -> list[str]:
    """A table whose first column is to the left and the rest to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    ]
