"""Keeps corpus text from acting on the terminal."""


def printable(text: str) -> str:
    """Corpus text with its control characters spelt out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
