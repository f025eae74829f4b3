"""Finds where sentences start, in any script."""

import re
from collections.abc import Iterator

# The language whose rules and abbreviations serve a script, where the recipe names none.
LANGUAGES = {
    "ru": "\u0400-\u04ff",
    "el": "\u0370-\u03ff",
    "hy": "\u0530-\u058f",
    "ar": "\u0600-\u06ff",
    "hi": "\u0900-\u097f",
    "my": "\u1000-\u109f",
    "am": "\u1200-\u137f",
    "ja": "\u3040-\u30ff",
    "zh": "\u4e00-\u9fff",
    "th": "\u0e00-\u0eff",
}
SCRIPTS = {language: re.compile(f"[{letters}]") for language, letters in LANGUAGES.items()}
# Thai and Lao have no end mark. A space after a long enough phrase is the nearest thing.
THAI_SENTENCE = re.compile(r".{40,}?[\u0e00-\u0eff] +(?=[\u0e01-\u0e44\u0e81-\u0ec4])|.+")
SAMPLED_CHARACTERS = 400


def sentence_starts(text: str, language: str | None) -> Iterator[int]:
    """Character positions. Every line opens a sentence."""
    import sentencex  # only here, so that a prepared corpus trains without it

    language, line_start = language or _language_of(text[:SAMPLED_CHARACTERS]), 0
    for line in text.split("\n"):
        if language in ("th", "lo"):
            yield from (line_start + sentence.start() for sentence in THAI_SENTENCE.finditer(line))
        elif line:
            for sentence in sentencex.get_sentence_boundaries(language, line):
                if sentence["text"].strip():
                    yield line_start + sentence["start_index"]
        line_start += len(line) + 1


def _language_of(text: str) -> str:
    if text.isascii():
        return "en"
    return next((name for name, script in SCRIPTS.items() if len(script.findall(text)) > len(text) / 4), "en")
