"""Which columns of a table are its texts and its label. Where two choices are sensible, the user makes it."""

import itertools
import re
import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions, PredictOptions
from mlm_recipe.corpus.readers.records import (
    LONGEST_LABEL,
    USUAL_COLUMNS,
    WORD_COLUMNS,
    named_column,
    plain_name,
)
from mlm_recipe.finetune.cells import is_empty, is_number, list_in, span_in, text_in, written
from mlm_recipe.finetune.rows import Row
from mlm_recipe.messages import RecipeError

SAMPLED_ROWS, SAMPLED_CHARACTERS, SHOWN_READINGS = 1000, 2000, 6
PAIRS = [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence")]
PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "sentence_", "question", "text", "text_")]
PAIRS += [(f"{name}_a", f"{name}_b") for name in ("sentence", "text")]
TAG_COLUMNS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "upos", "pos_tags", "pos")
# Each is matched against the last word of a column's name.
TEXT_NAME = (
    "|".join(USUAL_COLUMNS) + "|review|comment|message|tweet|abstract|description|title|headline|utterance"
)
TEXT_NAME += "|query|question|answer|passage|paragraph|context|claim|aspect|keyword|term|target|subject"
ANSWER_NAME = "labels?|targets?|class(es)?"
CLASS_NAME = (
    "class(es)?|categor(y|ies)|intents?|topics?|sentiment|emotions?|polarity|stance|tags?|genres?|codes?"
)
SCALE_NAME = "scores?|ratings?|stars|similarity|relatedness"
BOOKKEEPING_NAME = (
    "u?u?id|idx|index|#|no|nr|number|unnamed|split|fold|source|file|url|date|time|timestamp|at|lang"
)
BOOKKEEPING_NAME += "|author|user|username|customer|name|e?mail|annotator|tokens|words|chars|count|length|len"
FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x", "✓"), True)
FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "n", ""), False)


def ambiguous(problem: str, readings: Mapping[str, str]) -> RecipeError:
    """`readings` says, for the flags that choose each reading, what that reading is."""
    shown = (f"For {meaning}, set {flags}." for flags, meaning in readings.items())
    return RecipeError(" ".join([f"{problem}.", *itertools.islice(shown, SHOWN_READINGS)]))


def flag(name: str, value: str) -> str:
    return f"--{name} {shlex.quote(value)}"


def is_named(column: str, pattern: str) -> bool:
    words = re.findall(r"[^\W\d_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])|\(.*\)", " ", column).casefold())
    return bool(words and re.fullmatch(pattern, words[-1]))


class Column:
    """What a sample of its cells shows."""

    def __init__(self, name: str, cells: list[Any]) -> None:
        self.name, self.cells = name, cells
        self.filled = [cell for cell in cells if not is_empty(cell)]
        self.values = [written(text_in(cell)[:SAMPLED_CHARACTERS]) for cell in self.filled]
        self.distinct = len(set(self.values))
        self.recurs = self.distinct <= len(self.values) / 2

    def _mostly(self, flags: Iterable[Any]) -> bool:
        return sum(map(bool, flags)) > len(self.filled) / 2

    @cached_property
    def holds_lists(self) -> bool:
        return self._mostly(list_in(cell) is not None for cell in self.filled)

    @cached_property
    def holds_spans(self) -> bool:
        return self.holds_lists and any(span_in(item) for cell in self.filled for item in list_in(cell) or ())

    @cached_property
    def holds_words(self) -> bool:
        """One in each cell, or nearly."""
        several = sum(" " in value or len(value) > LONGEST_LABEL for value in self.values)
        return not self.holds_lists and several <= len(self.values) / 20

    @cached_property
    def holds_flags(self) -> bool:
        return bool(self.values) and all(value.casefold() in FLAGS for value in self.values)

    @cached_property
    def has_letters(self) -> bool:
        return self._mostly(
            re.search(r"[^\d\s.,:/+-]", value) and not is_number(value) for value in self.values
        )

    @cached_property
    def mean_words(self) -> float:
        """A run of characters counts for several where words are not spaced, as in Chinese or DNA."""
        words = (
            [word for word in value.split() if not re.search(r"://|@|\d.*\d", word)] for value in self.values
        )
        return statistics.fmean([sum(1 + len(word.encode()) // 15 for word in each) for each in words] or [0])

    @property
    def is_bookkeeping(self) -> bool:
        return is_named(self.name, BOOKKEEPING_NAME) and self.mean_words < 5

    @property
    def is_text(self) -> bool:
        if not self.has_letters or self.is_bookkeeping or self.holds_lists or self.holds_flags:
            return False
        return is_named(self.name, TEXT_NAME) or self.mean_words >= 2

    def restates(self, other: "Column") -> bool:
        """As a class's name does its number."""
        pairs = {(str(ours), str(theirs)) for ours, theirs in zip(self.cells, other.cells, strict=True)}
        return self.recurs and len(pairs) == self.distinct == other.distinct


class Table:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.name = rows[0].source
        sample = [row.cells() for row in rows[:: 1 + len(rows) // SAMPLED_ROWS]]
        names: list[str] = []
        for cells in sample:  # a later file may spell a name otherwise
            earlier = {plain_name(name) for name in names if name not in cells}
            names += [name for name in cells if name not in names and plain_name(name) not in earlier]
        self.columns = {
            name: Column(name, [cells.get(named_column(cells, [name]) or name) for cells in sample])
            for name in names
        }

    def find(self, *names: str) -> Column | None:
        return self.columns.get(named_column(self.columns, names) or "\0")

    def asked(self, key: str, name: str | None) -> Column | None:
        if name and not self.find(name):
            raise RecipeError(
                f"{self.name} has no column '{name}'. Set --{key} to one of: {', '.join(self.columns)}."
            )
        return self.find(name) if name else None

    @property
    def words(self) -> Column | None:
        """The column that is named for words to tag, unless it only counts them."""
        found = filter(None, map(self.find, WORD_COLUMNS))
        return next((column for column in found if column.has_letters), None)

    def labels(self, options: FinetuneOptions) -> list[Column]:
        """One, or those that together give a text's several labels."""
        if name := options.label_column:
            inside = [column for column in self.columns.values() if column.name.startswith(f"{name}.")]
            parts = [name] if self.find(name) else [part.strip() for part in name.split(",")]
            return inside or [column for part in parts if (column := self.asked("label_column", part))]
        texts = [self.find(name) for name in (options.text_column, options.text_pair_column) if name]
        pool = [column for column in self.columns.values() if column.filled and column not in texts]
        if len(choices := self._label_choices(pool)) == 1:
            return choices[0]
        if choices:
            names = [",".join(column.name for column in choice) for choice in choices]
            readings = {flag("label_column", name): f"'{name}'" for name in names}
            raise ambiguous(
                f"Which column of {self.name} is the label? It may be {' or '.join(names[:SHOWN_READINGS])}",
                readings,
            )
        possible = [column.name for column in pool if column.recurs or not column.has_letters]
        varied = [
            f"'{each.name}'" for each in pool if each.name not in possible and each.name not in USUAL_COLUMNS
        ]
        raise RecipeError(
            f"No column of {self.name} is named as a label is: it has {', '.join(self.columns)}. "
            + (f"Most rows differ in {' and '.join(varied)}, which is no label. " if varied else "")
            + "Add a column 'label', or name the one that holds it with --label_column."
        )

    def _label_choices(self, pool: list[Column]) -> list[list[Column]]:
        stated = [each for each in pool if re.fullmatch(r"labels?[\W_]?\d*", plain_name(each.name))]
        if stated := list(dict.fromkeys(stated + [column for column in pool if column.holds_spans])):
            return [[column] for column in stated] + [stated] * (len(stated) > 1)
        if self.words and (tags := self.find(*TAG_COLUMNS)):
            return [[tags]]
        pool = [column for column in pool if not (column.is_text and not column.recurs)]
        answers = [
            each for each in pool if is_named(each.name, ANSWER_NAME) or "label" in each.name.casefold()
        ]
        named = [
            column
            for column in pool
            if column in answers
            or is_named(column.name, f"{CLASS_NAME}|{SCALE_NAME}")
            or column.name[:3] == "is_"
        ]
        flags = [column for column in pool if column.holds_flags and not column.is_bookkeeping]
        if len(flags) > 2 and all(column in flags for column in named):
            return [flags]
        # A name such as score or category may be the label's, or only describe the row.
        rivals = [
            column
            for column in pool
            if named and not answers and column.recurs and column.distinct > 1
            if not (column.is_bookkeeping or column.is_text or any(map(column.restates, named)))
        ]
        singles = dict.fromkeys(named + rivals + (flags if len(flags) > 1 else []))
        return [flags] * (len(flags) > 1) + [[column] for column in singles]

    def asked_texts(self, options: FinetuneOptions | PredictOptions) -> list[Column]:
        """Those that the flags name, or the two of a usual pair. A second text alone is not enough."""
        first, second = (
            self.asked(key, getattr(options, key)) for key in ("text_column", "text_pair_column")
        )
        for names in PAIRS:
            one, other = map(self.find, names)
            if one and other and first in (None, one) and second in (None, other):
                return [one, other]
        return [first, *filter(None, [second])] if first else []

    def texts(self, options: FinetuneOptions, labels: list[Column]) -> list[Column]:
        """One, or the two of a pair."""
        if found := self.asked_texts(options):
            if set(found) & set(labels):
                raise RecipeError(
                    f"'{labels[0].name}' cannot be both a text and the label. Set --label_column."
                )
            return found
        second = self.asked("text_pair_column", options.text_pair_column)
        pool = [each for each in self.columns.values() if each not in (*labels, second) and each.has_letters]
        texts = [column for column in pool if column.is_text and not column.restates(labels[0])]
        texts = texts or [each for each in pool if each is self.words or not each.is_bookkeeping]
        if len(texts) == 1:
            return [texts[0], *filter(None, [second])]
        if not texts:
            raise RecipeError(
                f"No column of {self.name} holds text: {', '.join(self.columns)}. Set --text_column."
            )
        names = [column.name for column in texts]
        readings = {flag("text_column", name): f"'{name}' alone" for name in names}
        for one, other in itertools.combinations(names, 2):
            readings[f"{flag('text_column', one)} {flag('text_pair_column', other)}"] = (
                f"'{one}' with '{other}'"
            )
        raise ambiguous(f"{self.name} has several columns of text: {', '.join(names)}", readings)
