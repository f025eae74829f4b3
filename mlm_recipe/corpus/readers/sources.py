"""Where documents come from: files or a Hub data set."""

import hashlib
import itertools
import random
import statistics
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mlm_recipe.config.recipe import READING_KEYS, Recipe
from mlm_recipe.corpus.readers import decoding, text_files
from mlm_recipe.corpus.readers.decoding import COMPRESSED_SUFFIXES, Span, encoding_of, tidy
from mlm_recipe.corpus.readers.digests import FileDigests
from mlm_recipe.corpus.readers.formats import (
    DOCUMENT_READERS,
    FORMAT_OF,
    LABELS,
    RECORD_READERS,
    detect_format,
    format_suffix,
)
from mlm_recipe.corpus.readers.hub_splits import load_splits
from mlm_recipe.corpus.readers.json_files import is_multiline
from mlm_recipe.corpus.readers.locating import (
    HELD_OUT_SPLITS,
    SAVED_SPLITS,
    SAVED_STATE,
    find_files,
    saved_held_out,
)
from mlm_recipe.corpus.readers.non_text import between_gaps
from mlm_recipe.corpus.readers.records import (
    SAMPLED_RECORDS,
    USUAL_COLUMNS,
    BadRecord,
    Numbered,
    choose_column,
    record_text,
)
from mlm_recipe.corpus.readers.spans import file_spans, row_group_spans
from mlm_recipe.corpus.readers.wiki import is_wiki_record, wiki_documents, wiki_text
from mlm_recipe.corpus.tokenization.encoder import segments
from mlm_recipe.messages import MachineError, RecipeError, summary

MANY_FILES, SMALL_FILE_BYTES, USUAL_COMPRESSION = 8, 1_000_000, 3
LONG_DOCUMENT = 20_000  # characters
SAMPLE_CHARACTERS, SAMPLED_PARTS = 32_000_000, 16
SEPARATOR_NOTES = {
    "blank_line": "blank lines separate documents",
    "line": "each line is a document",
    "file": "each file is a document",
    "heading": "each = title = opens a document",
}


class Piece(NamedTuple):
    """A part, or a span of its bytes, rows or row groups."""

    part: int
    span: Span | None = None
    layout: tuple[str, str] | None = None  # of a file, so that no worker has to find it again


class Source(ABC):
    """Documents in `parts`, each readable alone and again. `findings` counts what was detected."""

    def __init__(self, name: str, parts: int, recipe: Recipe) -> None:
        self.name, self.parts, self.recipe = name, parts, recipe
        self.findings: Counter[str] = Counter()
        self.is_sample = False
        self.stretch: int | None = None  # the characters that long documents are cut into, if they are

    @abstractmethod
    def fingerprint(self, digests: FileDigests) -> Any:
        """A JSON value that changes whenever the documents do."""

    @abstractmethod
    def _texts(self, piece: Piece) -> Iterator[str]: ...

    def pieces(self, size: int) -> list[list[Piece]]:
        """All of it in order, in groups of about `size` bytes where that can be done."""
        return [[Piece(part)] for part in range(self.parts)]

    def file_sizes(self) -> list[int]:
        return []

    def read(self, part: int) -> Iterator[str]:
        return self.read_piece(Piece(part))

    def read_piece(self, piece: Piece) -> Iterator[str]:
        try:
            for document in self._without_gaps(map(tidy, self._texts(piece))):
                if self.stretch and len(document) > LONG_DOCUMENT:
                    yield from filter(None, map(str.strip, segments(document, self.stretch)))
                elif document:
                    yield document
                else:
                    self.findings["Empty records skipped"] += 1
        except RecipeError:
            if piece.span:  # which does not know its lines' numbers; the whole part raises with the right one
                deque(self.read(piece.part), maxlen=0)
            raise

    def _without_gaps(self, documents: Iterable[str]) -> Iterator[str]:
        """Yields each stretch between a sequence's gaps as a document, since its neighbours are unknown."""
        for document in documents:
            stretches = between_gaps(document) if self.recipe.skip_non_text else [document]
            if len(stretches) == 1:
                yield document
            else:
                self.findings["Gaps in sequences left out"] += len(stretches) - 1
                yield from filter(None, map(str.strip, stretches))

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self.read, range(self.parts)))

    def _record_texts(
        self,
        records: Callable[[Span | None], Iterator[Numbered]],
        span: Span | None,
        where: str,
        unit: str,
        kind: str,
    ) -> Iterator[str]:
        """The column is chosen from the first records of the whole part."""
        first = list(itertools.islice(whole := records(None), SAMPLED_RECORDS))
        sample = [record for _, record in first if not isinstance(record, BadRecord)]
        column = choose_column(sample, self.recipe.text_column, where)
        self.findings[f"{kind} with text in '{column}'"] += _opens_part(span)
        for number, record in records(span) if span else itertools.chain(first, whole):
            try:
                if isinstance(record, BadRecord):
                    raise record
                if len(text := record_text(record, column)) > decoding.LONGEST_RECORD:
                    raise decoding.too_long(where, number, unit=unit)
                yield wiki_text(text) if self.recipe.skip_non_text and is_wiki_record(record) else text
            except BadRecord as problem:
                if not self.recipe.skip_bad_records:
                    raise RecipeError(
                        f"{where}, {unit} {number}, {problem}. Mend it, or skip and count such records with "
                        "--skip_bad_records."
                    ) from None
                self.findings["Bad records skipped"] += 1


def text_bytes(path: Path) -> int:
    """A guess, for a compressed file."""
    return path.stat().st_size * (USUAL_COMPRESSION if path.suffix in COMPRESSED_SUFFIXES else 1)


def common_separator(files: Sequence[Path], asked: str) -> str:
    """Returns what ends a document in all of these text files, or "auto" where each must show that itself."""
    sizes = [path.stat().st_size for path in files if FORMAT_OF.get(format_suffix(path), "text") == "text"]
    are_many = len(sizes) >= MANY_FILES and statistics.median(sizes) < SMALL_FILE_BYTES
    return "file" if are_many and asked == "auto" else asked


def _opens_part(span: Span | None) -> bool:
    return span is None or span[0] == 0


class FileSource(Source):
    def __init__(self, patterns: list[str], key: str, recipe: Recipe) -> None:
        outputs = recipe.folder, recipe.cache_folder
        self.files = find_files(patterns, key, outputs, recipe.skip_non_text, recipe.text_column)
        super().__init__(", ".join(patterns), len(self.files), recipe)
        self.separator = common_separator(self.files, recipe.document_separator)
        self.columns = [recipe.text_column] if recipe.text_column else USUAL_COLUMNS

    def fingerprint(self, digests: FileDigests) -> Any:
        contents = digests.of(self.files, is_quick=self.recipe.streaming)
        suffixes = [format_suffix(path) for path in self.files]
        # A stream meets a bad record only mid-run, and must be able to resume past it.
        keys = [key for key in READING_KEYS if not (self.recipe.streaming and key == "skip_bad_records")]
        return [contents, suffixes, [getattr(self.recipe, key) for key in keys]]

    def file_sizes(self) -> list[int]:
        return [path.stat().st_size for path in self.files]

    def pieces(self, size: int) -> list[list[Piece]]:
        groups: list[list[Piece]] = []
        filled = size
        for part, own in enumerate(self.file_sizes()):
            if own > 2 * size and len(cut := self._cut(part, size)) > 1:
                groups, filled = [*groups, *([piece] for piece in cut)], size
                continue
            if filled + own > size:
                groups.append([])
                filled = 0
            groups[-1].append(Piece(part))
            filled += text_bytes(self.files[part])
        return groups

    def _cut(self, part: int, size: int) -> list[Piece]:
        layout, path, encoding = self._layout(part), self.files[part], self.recipe.encoding
        if layout[0] == "parquet":
            spans = row_group_spans(path, size)
        else:
            separator = "line" if layout[0] == "json" and not is_multiline(path, encoding) else layout[1]
            spans = file_spans(path, encoding, separator, size)
        return [Piece(part, span, layout) for span in spans]

    def _layout(self, part: int) -> tuple[str, str]:
        """The format, and for plain text what ends a document. Finding that may read all of the file."""
        path, encoding = self.files[part], self.recipe.encoding
        kind: str = self.recipe.file_format
        if kind == "auto":
            kind = detect_format(path, encoding, self.columns)
        if kind != "text":
            return kind, ""
        return kind, text_files.find_separator(path, encoding) if self.separator == "auto" else self.separator

    def _texts(self, piece: Piece) -> Iterator[str]:
        (kind, separator), path, encoding = (
            piece.layout or self._layout(piece.part),
            self.files[piece.part],
            self.recipe.encoding,
        )
        is_binary = kind in ("parquet", "arrow")
        label = f"{LABELS[kind]} files" + ("" if is_binary else f" ({encoding_of(path, encoding)})")
        if kind in RECORD_READERS:

            def records(span: Span | None) -> Iterator[Numbered]:
                if span:
                    return RECORD_READERS[kind](path, encoding, self.columns, span)
                return RECORD_READERS[kind](path, encoding, self.columns)

            return self._record_texts(records, piece.span, str(path), "row" if is_binary else "line", label)
        if kind != "text":
            self.findings[label] += 1
            if kind == "wikiextractor":
                return wiki_documents(path, encoding, is_cleaned=self.recipe.skip_non_text)
            return DOCUMENT_READERS[kind](path, encoding)
        note = f"{label} in which {SEPARATOR_NOTES[separator]} (document_separator {separator})"
        self.findings[note] += _opens_part(piece.span)
        return text_files.plain_documents(path, encoding, separator, piece.span)


class HubSource(Source):
    def __init__(self, name: str, dataset: Any, recipe: Recipe) -> None:
        super().__init__(name, dataset.num_shards if recipe.streaming else 1, recipe)
        self.dataset = dataset
        if dataset.features:  # so that no image or sound is decoded
            is_text = {key: "string" in str(kind) for key, kind in dataset.features.items()}
            self.dataset = dataset.select_columns([key for key in is_text if is_text[key]] or list(is_text))

    def fingerprint(self, digests: FileDigests) -> Any:
        if not self.recipe.streaming:
            return [self.dataset._fingerprint, self.recipe.text_column]
        first = "\0".join(itertools.islice(self.read(0), SAMPLED_RECORDS))
        return [self.name, self.parts, hashlib.sha256(first.encode()).hexdigest()]

    def pieces(self, size: int) -> list[list[Piece]]:
        if self.recipe.streaming:
            return super().pieces(size)
        rows = len(self.dataset)
        at_once = max(1, size * rows // max(1, self.dataset.data.nbytes))
        return [[Piece(0, (first, min(rows, first + at_once)))] for first in range(0, rows, at_once)]

    def _texts(self, piece: Piece) -> Iterator[str]:
        def records(span: Span | None) -> Iterator[Numbered]:
            return enumerate(self._records(piece.part, span), start=1)

        return self._record_texts(records, piece.span, self.name, "row", "Data set shards")

    def _records(self, part: int, span: Span | None) -> Iterator[Any]:
        try:
            rows = self.dataset.shard(self.parts, part) if self.parts > 1 else self.dataset
            yield from rows.select(range(*span)) if span else rows
        except Exception as error:
            raise MachineError(
                f"Cannot read the data set '{self.name}': {summary(error)}. Check your connection and run "
                "the same command again."
            ) from None


class SampledSource(Source):
    """The starts of some parts of a source that is too large to read."""

    def __init__(self, whole: Source) -> None:
        super().__init__(whole.name, 1, whole.recipe)
        self.whole = whole

    def fingerprint(self, digests: FileDigests) -> Any:
        return ["sample", self.whole.fingerprint(digests)]

    def _texts(self, piece: Piece) -> Iterator[str]:
        self.findings.update(self._sample[1])
        return iter(self._sample[0])

    @cached_property
    def _sample(self) -> tuple[list[str], Counter[str]]:
        """And what was detected in it."""
        self.whole.findings.clear()
        parts, total = self.whole.parts, 0
        texts: dict[int, list[str]] = {}
        for part in random.Random(0).sample(range(parts), parts):
            enough = total + SAMPLE_CHARACTERS // min(parts, SAMPLED_PARTS)
            for text in self.whole.read(part):
                texts.setdefault(part, []).append(text)
                if (total := total + len(text)) >= enough:
                    self.is_sample = True
                    break
            if total >= SAMPLE_CHARACTERS:
                self.is_sample = True
                break
        return [text for part in sorted(texts) for text in texts[part]], self.whole.findings.copy()


def open_sources(recipe: Recipe) -> tuple[Source | None, Source | None]:
    """The training text, and the held-out text if it is given apart."""
    files, apart, name = recipe.train_files, recipe.eval_files, recipe.dataset_name
    if name and any(Path(name, file).exists() for file in (SAVED_SPLITS, SAVED_STATE)):
        files = [_saved_split(name, recipe.train_split)]
        apart, name = [_saved_split(name, recipe.eval_split)] if recipe.eval_split else apart, None
    apart = apart or saved_held_out(files or [])
    held_out = FileSource(apart, "eval_files", recipe) if apart else None
    if not name:
        return FileSource(files, "train_files", recipe) if files else None, held_out
    train, validation = load_splits(
        name, recipe.dataset_config_name, recipe, HELD_OUT_SPLITS, recipe.streaming
    )
    if held_out is None and validation is not None:
        scored = HubSource(f"{name} (held out)", validation, recipe)
        return HubSource(name, train, recipe), SampledSource(scored) if recipe.streaming else scored
    return HubSource(name, train, recipe), held_out


def _saved_split(folder: str, split: str | None) -> str:
    if split and not Path(folder, split).is_dir():
        raise RecipeError(f"{folder} has no folder '{split}'. Name a whole split of a saved data set.")
    return str(Path(folder, split)) if split else folder
