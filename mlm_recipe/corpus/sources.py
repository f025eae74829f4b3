"""Where documents come from: text files, JSON Lines or a Hub data set."""

import hashlib
import itertools
import json
import os
import statistics
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.decoding import read_lines, tidy
from mlm_recipe.corpus.locating import RECORD_SUFFIXES, find_files, format_suffix
from mlm_recipe.messages import RecipeError, count, summary

MANY_FILES, SMALL_FILE_BYTES = 8, 1_000_000
SAMPLED_RECORDS = 100
USUAL_COLUMNS = ("text", "content", "body", "document", "sentence")
SEPARATOR_NOTES = {
    "blank_line": "blank lines separate documents",
    "line": "each line is a document",
    "file": "each file is a document",
}


class Source(ABC):
    """Documents that can be read many times. `findings` holds what the last reading detected."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.findings: Counter[str] = Counter()

    @abstractmethod
    def fingerprint(self) -> Any:
        """A JSON value that changes whenever the documents do."""

    @abstractmethod
    def _texts(self) -> Iterator[str]: ...

    def __iter__(self) -> Iterator[str]:
        self.findings = Counter()
        for text in self._texts():
            if document := tidy(text):
                yield document
            else:
                self.findings["Empty records skipped"] += 1


class FileSource(Source):
    def __init__(self, patterns: list[str], key: str, recipe: Recipe) -> None:
        super().__init__(", ".join(patterns))
        self.files = find_files(patterns, key)
        self.recipe = recipe

    def fingerprint(self) -> Any:
        digests = []
        for path in self.files:
            with path.open("rb") as stream:
                digests.append([_holds_records(path), hashlib.file_digest(stream, "sha256").hexdigest()])
        keys = ("text_column", "document_separator", "encoding", "skip_bad_records")
        return [digests, [getattr(self.recipe, key) for key in keys]]

    def _texts(self) -> Iterator[str]:
        separator = self.recipe.document_separator
        sizes = [path.stat().st_size for path in self.files if not _holds_records(path)]
        if separator == "auto" and len(sizes) >= MANY_FILES and statistics.median(sizes) < SMALL_FILE_BYTES:
            separator = "file"
        for path in self.files:
            yield from self._records(path) if _holds_records(path) else self._plain_text(path, separator)

    def _plain_text(self, path: Path, separator: str) -> Iterator[str]:
        if separator == "auto":
            runs = itertools.groupby(read_lines(path, self.recipe.encoding), key=_has_text)
            blocks = (has_text for has_text, _ in runs if has_text)
            separator = "blank_line" if len(list(itertools.islice(blocks, 2))) == 2 else "line"
        self.findings[
            f"Text files in which {SEPARATOR_NOTES[separator]} (document_separator {separator})"
        ] += 1
        lines = read_lines(path, self.recipe.encoding)
        if separator == "file":
            yield "".join(lines)
        elif separator == "line":
            yield from filter(_has_text, lines)
        else:
            yield from ("".join(run) for has_text, run in itertools.groupby(lines, _has_text) if has_text)

    def _records(self, path: Path) -> Iterator[str]:
        column = self.recipe.text_column or self._find_column(path)
        for number, line in enumerate(read_lines(path, self.recipe.encoding), start=1):
            if not _has_text(line):
                continue
            try:
                text = _record_text(_parse_record(line), column)
            except BadRecord as problem:
                if not self.recipe.skip_bad_records:
                    raise RecipeError(
                        f"{path}, line {number}, {problem}. Mend it, or skip and count such lines with "
                        "--skip_bad_records."
                    ) from None
                self.findings["Bad records skipped"] += 1
            else:
                yield text
        self.findings[f"JSON Lines files with text in '{column}'"] += 1

    def _find_column(self, path: Path) -> str:
        """From the first records together, since any one may lack its text."""
        fields: dict[str, Any] = {}
        for line in itertools.islice(
            filter(_has_text, read_lines(path, self.recipe.encoding)), SAMPLED_RECORDS
        ):
            with suppress(BadRecord):  # it is reported when its turn comes
                fields |= {
                    key: value for key, value in _parse_record(line).items() if fields.get(key) is None
                }
        return choose_column(fields, str(path)) if fields else USUAL_COLUMNS[0]


class HubSource(Source):
    def __init__(self, name: str, dataset: Any, column: str | None) -> None:
        super().__init__(name)
        self.dataset = dataset
        kinds = {key: getattr(feature, "dtype", "") for key, feature in dataset.features.items()}
        sample = {key: "" for key, kind in kinds.items() if "string" in kind}
        if column is not None and column not in sample:
            raise RecipeError(f"{name} has no text column '{column}'. Choose from: {', '.join(sample)}.")
        self.column = column or choose_column(sample, name)

    def fingerprint(self) -> Any:
        return [self.dataset._fingerprint, self.column]

    def _texts(self) -> Iterator[str]:
        for batch in self.dataset.select_columns([self.column]).iter(batch_size=256):
            yield from (text or "" for text in batch[self.column])
        self.findings[f"Data set splits with text in '{self.column}'"] += 1


class BadRecord(Exception):
    """One line that cannot be read. The message continues 'FILE, line N, ...'."""


def choose_column(record: Mapping[str, Any], where: str) -> str:
    by_name = {key.strip().lower(): key for key in record}
    for name in USUAL_COLUMNS:
        if name in by_name:
            return by_name[name]
    candidates = [key for key, value in record.items() if isinstance(value, str)]
    if len(candidates) == 1:
        return candidates[0]
    raise RecipeError(
        f"Several or no fields of {where} could be the text: {', '.join(candidates or record) or 'none'}. "
        "Name it with --text_column."
    )


def open_sources(recipe: Recipe) -> tuple[Source, Source | None]:
    """The training text, and the held-out text if it is given apart."""
    held_out = FileSource(recipe.eval_files, "eval_files", recipe) if recipe.eval_files else None
    if recipe.dataset_name:
        train, validation = _hub_splits(recipe)
        return train, held_out or validation
    if not recipe.train_files:
        raise RecipeError("The recipe names no text. Add --train_files PATH or --dataset_name NAME.")
    files = FileSource(recipe.train_files, "train_files", recipe)
    return files, held_out


def _hub_splits(recipe: Recipe) -> tuple[Source, Source | None]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or even a local folder calls the network
    name = str(recipe.dataset_name)
    try:
        import datasets

        splits = datasets.load_dataset(name, recipe.dataset_config_name)
    except Exception as error:
        raise RecipeError(
            f"Cannot load the data set '{name}': {summary(error)}. Check dataset_name, "
            "dataset_config_name and your connection."
        ) from None
    if "train" not in splits:
        raise RecipeError(
            f"'{name}' has no train split, only {count(len(splits), 'other')}: {', '.join(splits)}. "
            "Export the one you want as JSON Lines and pass it as --train_files."
        )
    train = HubSource(name, splits["train"], recipe.text_column)
    if "validation" not in splits:
        return train, None
    return train, HubSource(f"{name} (validation)", splits["validation"], recipe.text_column)


def _holds_records(path: Path) -> bool:
    return format_suffix(path) in RECORD_SUFFIXES


def _has_text(line: str) -> bool:
    return bool(line) and not line.isspace()


def _parse_record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise BadRecord('is not one whole JSON object, such as {"text": "..."}')
    return record


def _record_text(record: dict[str, Any], column: str) -> str:
    if column not in record:
        raise BadRecord(f"has no field '{column}' (see --text_column), only: {', '.join(record)}")
    if not isinstance(record[column], str | None):
        raise BadRecord(f"holds something other than text in '{column}' (see --text_column)")
    return record[column] or ""
