"""A labelled task. One step settles its columns, its kind and its labels, and says what it understood."""

import bisect
import dataclasses
import heapq
import itertools
import random
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlm_recipe.config.task_options import FinetuneOptions, PredictOptions
from mlm_recipe.corpus.readers.decoding import tidy
from mlm_recipe.corpus.readers.locating import find_files
from mlm_recipe.finetune.cells import text_in, words_in, written
from mlm_recipe.finetune.columns import VERDICTS, Column, Table
from mlm_recipe.finetune.copies import copies_of_trained, fold_numbers, held_out_places
from mlm_recipe.finetune.inputs import file_source, rows_of, text_columns
from mlm_recipe.finetune.labels import Labels, LeftOut
from mlm_recipe.finetune.rows import Row, check_columns, task_rows
from mlm_recipe.finetune.sentences import checked_tags, sentences_of, tagged_column
from mlm_recipe.finetune.tags import marks_entities
from mlm_recipe.messages import RecipeError, count, log

SHOWN_CLASSES, SCALE_STRATA, FEWEST_JUDGED = 8, 4, 10
SKEWED = 0.3  # the deviation of the classes' sizes over their mean; two classes reach it at 65 to 35
FEW_LABELS, FEW_IN_A_CLASS, FEW_CHARACTERS, FOLDS, FEWEST_FOLDS = 1000, 20, 150_000, 5, 3
MOST_UNLABELLED, LONGEST_UNLABELLED = 3000, 2000  # texts, and characters of each
TOTAL = re.compile(r"(Grand [Tt]otal|Totale?|TOTAL|Summe|Gesamt|Итого|合计|合計):?")
NO_TEXT = LeftOut("with no text")
Item = TypeVar("Item")


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, a pair, or the words to tag
    labels: tuple[Any, ...]  # one, or one for each word; the several classes of a text are one tuple


@dataclasses.dataclass(frozen=True)
class Task:
    kind: str
    train: list[Example]
    held_out: list[Example]
    columns: tuple[str, ...] = ()  # of the texts
    copies: tuple[int, ...] = ()  # the places of held-out examples that copy a training one
    left_out: tuple[tuple[str, int], ...] = ()  # each reason, and for how many examples
    has_few_labels: bool = False  # then cross-validation chooses how to fit it
    folds: tuple[int, ...] = ()  # of the training examples, where something is chosen or tuned on them
    unlabelled: tuple[str, ...] = ()

    @property
    def is_cross_validated(self) -> bool:
        """Then each example is scored by a model that was not trained on its fold."""
        return self.held_out is self.train

    def splits(self) -> list[tuple[Any, Any]]:
        """The places of training and of held-out labels, for each model that the scores need."""
        if not self.is_cross_validated:
            return [(slice(None), slice(None))]
        folds = np.array(self.folds)
        return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]

    def classes_of(self, example: Example) -> tuple[str, ...]:
        return (
            ()
            if self.kind == "regression"
            else example.labels[0]
            if self.kind == "multi_label"
            else example.labels
        )

    @cached_property
    def sizes(self) -> Counter[str]:
        """Of the training classes. A held-out label outside them can only be got wrong."""
        return Counter(name for example in self.train for name in self.classes_of(example))

    @cached_property
    def classes(self) -> list[str]:
        return sorted(self.sizes)

    @cached_property
    def metric(self) -> str:
        """The headline. Accuracy would reward a model for ignoring a small class."""
        if self.kind == "classification":
            sizes = self.sizes.values()
            return "macro_f1" if statistics.pstdev(sizes) >= SKEWED * statistics.fmean(sizes) else "accuracy"
        if self.kind == "tagging":
            return "entity_f1" if marks_entities(self.sizes.elements()) else "accuracy"
        return "spearman" if self.kind == "regression" else "micro_f1"

    def by_example(self, guesses: Iterable[Any]) -> list[list[Any]]:
        """Shares out one guess for each held-out label."""
        left = iter(guesses)
        return [list(itertools.islice(left, len(example.labels))) for example in self.held_out]

    def fresh(self, items: Sequence[Item]) -> list[Item]:
        """Of one item for each held-out example, those that are not for a copy."""
        copies = set(self.copies)
        return [item for at, item in enumerate(items) if at not in copies]


class Reading(NamedTuple):
    kind: str
    columns: list[Column]  # of the texts
    sides: list[list[Example | LeftOut]]  # to train on, and to score on


def load_task(options: FinetuneOptions, data: Any = None, eval_data: Any = None) -> Task:
    rows = task_rows(options, data, eval_data)
    table = Table(rows[0])
    labels, left_out = table.labels(options), Counter[str]()
    if (verdicts := table.find("answer")) and set(verdicts.values) <= VERDICTS and verdicts not in labels:
        kept = [[row for row in side if row.cell(verdicts.name) in ("accept", None)] for side in rows]
        left_out += Counter({"examples that were not accepted": sum(map(len, rows)) - sum(map(len, kept))})
        rows = kept[0] or rows[0], kept[1]
    check_columns([*rows[0], *rows[1]], [column.name for column in labels if len(labels) == 1])
    reading = _tagged(rows, table, labels, options) or _labelled(rows, table, labels, options)
    check_columns([*rows[0], *rows[1]], [column.name for column in reading.columns])
    name, sides = ",".join(column.name for column in labels), []
    for side, role in zip(reading.sides, ("training", "held-out"), strict=True):
        left_out.update(f"{role} examples {each.reason}" for each in side if isinstance(each, LeftOut))
        sides.append([each for each in side if isinstance(each, Example)])
    for reason, number in left_out.items():
        log.warning(f"Left out {number:,} {reason}.")
    if rows[1] and not any(label != () for example in sides[1] for label in example.labels):
        raise RecipeError(
            f"No held-out example has a label in '{name}', so none can be scored. Give --eval_files a "
            "labelled file, or leave it out to hold out some of the training examples."
        )
    task = Task(reading.kind, sides[0], sides[1], tuple(column.name for column in reading.columns))
    _check_labels(task, name)
    task = _with_fresh_examples(task, options, left_out)
    _describe(
        task, name, [each for each in table.columns.values() if each not in (*labels, *reading.columns)]
    )
    return dataclasses.replace(
        task, left_out=tuple(left_out.items()), unlabelled=_unlabelled_texts(task, options)
    )


def _tagged(
    rows: Sequence[list[Row]], table: Table, labels: list[Column], options: FinetuneOptions
) -> Reading | None:
    words = tagged_column(table, labels[0], options) if len(labels) == 1 else None
    train = sentences_of(rows[0], words, labels[0]) if words else None
    held_out = sentences_of(rows[1], words, labels[0]) if words and rows[1] else []
    if words and train is not None and held_out is not None:
        tags = checked_tags(train + held_out, labels[0].name, options)
        examples = [
            own if isinstance(own, LeftOut) and texts else Example(tuple(texts), own) if texts else NO_TEXT
            for (_, texts, _), own in zip(train + held_out, tags, strict=True)
        ]
        return Reading("tagging", [words], [examples[: len(train)], examples[len(train) :]])
    if words and (options.task == "tagging" or train or marks_entities(labels[0].values)):
        raise RecipeError(
            f"'{words.name}' has one word a row, and nothing shows where a sentence ends. Add a column "
            "sentence_id or blank lines or, to label each word alone, set --task classification."
        )
    if options.task == "tagging":
        raise RecipeError(f"'{labels[0].name}' has no tag for each word, and no spans. Check --label_column.")
    return None


def _labelled(
    rows: Sequence[list[Row]], table: Table, labels: list[Column], options: FinetuneOptions
) -> Reading:
    columns, every = table.texts(options, labels), [*rows[0], *rows[1]]
    for last in (side[-1] for side in rows if side):
        for cell in (cell for cell in map(written, last.record.values()) if TOTAL.fullmatch(cell)):
            raise RecipeError(f"{last.place()}, has '{cell}', so it seems to be no example. Delete it.")
    kind, values = Labels(every, len(rows[0]), [column.name for column in labels], options).read()
    examples: list[Example | LeftOut] = []
    for row, value in zip(every, values, strict=True):
        cells = (row.cell(column.name) for column in columns)
        texts = tuple(tidy(text_in(words_in(cell) or cell)) for cell in cells)
        examples.append(
            NO_TEXT if not any(texts) else value if isinstance(value, LeftOut) else Example(texts, (value,))
        )
    return Reading(kind, columns, [examples[: len(rows[0])], examples[len(rows[0]) :]])


def _check_labels(task: Task, name: str) -> None:
    if not task.train:
        raise RecipeError(
            f"No training example has both a text and a label in '{name}'. Check --label_column."
        )
    if len({label for example in task.train for label in example.labels}) < 2:
        raise RecipeError(
            f"Every training example has the same '{name}', so there is nothing to learn. Add others."
        )
    scored = Counter(name for example in task.held_out for name in task.classes_of(example))
    if sum(size for name, size in scored.items() if name not in task.sizes) > scored.total() / 2:
        raise RecipeError(
            f"Most held-out labels, such as '{min(scored.keys() - task.sizes.keys())}', are not among the "
            f"training ones, such as '{task.classes[0]}'. Write them alike in both."
        )
    sizes = task.sizes + scored
    if sizes.total() >= FEWEST_JUDGED and len(sizes) > sizes.total() / 2:
        raise RecipeError(
            f"'{name}' has {len(sizes):,} different values among {sizes.total():,}, too many to be classes. "
            "Name another --label_column or, if they are amounts, set --task regression."
        )


def _with_fresh_examples(task: Task, options: FinetuneOptions, left_out: Counter[str]) -> Task:
    """With held-out examples that training does not give away, and sampled as the user asked."""

    def sample(examples: list[Example], key: str) -> list[Example]:
        if not (most := getattr(options, key)) or most >= len(examples):
            return examples
        left_out[f"examples beyond {key}"] = len(examples) - most
        return random.Random(0).sample(examples, most)

    def compared(examples: list[Example]) -> tuple[list[tuple[str, ...]], list[Hashable]]:
        has_classes = task.kind in ("classification", "multi_label")
        return [each.texts for each in examples], [each.labels if has_classes else None for each in examples]

    def with_folds(train: list[Example], held_out: list[Example], copies: Iterable[int] = ()) -> Task:
        own = dataclasses.replace(task, train=train, held_out=held_out, copies=tuple(sorted(copies)))
        folds = (
            (FOLDS if len(train) <= 400 else FEWEST_FOLDS) if has_few else 10 * (task.kind == "multi_label")
        )
        numbers = fold_numbers(*compared(train), _strata(own), folds) if folds else ()
        if len(set(numbers)) < 2:
            return own
        return dataclasses.replace(own, folds=numbers, has_few_labels=has_few)

    train = sample(task.train, "max_train_samples")
    has_few = _has_few_labels(task, train, options)
    if held_out := sample(task.held_out, "max_eval_samples"):
        if len(copies := copies_of_trained(*compared(train + held_out), len(train))) < len(held_out):
            return with_folds(train, held_out, copies)
        log.warning(
            "Every held-out example copies a training one, so it is scored on a part of those instead."
        )
        left_out["held-out examples that copy training ones"] = len(held_out)
    if not (places := held_out_places(*compared(task.train), _strata(task))):
        raise RecipeError(
            f"The {count(len(task.train), 'example')} have too few different texts in each class to hold any "
            "out. Add more, or name others to score on with --eval_files."
        )
    if has_few and (whole := with_folds(train, train)).has_few_labels:
        return whole
    left_out.pop("examples beyond max_train_samples", None)
    train, held_out = (
        [x for at, x in enumerate(task.train) if (at in places) == side] for side in (False, True)
    )
    return with_folds(sample(train, "max_train_samples"), sample(held_out, "max_eval_samples"))


def _has_few_labels(task: Task, train: list[Example], options: FinetuneOptions) -> bool:
    """A linear head reads one text, and several fits of many or long ones would take too long."""
    is_single = task.kind != "tagging" and len(task.columns) == 1
    if options.unlabelled_files and not (
        is_single and task.kind == "classification" and options.mode == "auto"
    ):
        raise RecipeError(
            "--unlabelled_files helps to give single texts one class each, with --mode auto. For this task, "
            "adapt the encoder to that text with 'mlm-recipe train adapt'."
        )
    is_small = len(train) <= min(max(FEW_LABELS, FEW_IN_A_CLASS * len(task.classes)), 2 * FEW_LABELS)
    is_short = sum(len(example.texts[0]) for example in train) <= FEW_CHARACTERS
    return (
        options.mode == "auto" and is_single and (bool(options.unlabelled_files) or (is_small and is_short))
    )


def _unlabelled_texts(task: Task, options: FinetuneOptions) -> tuple[str, ...]:
    """A fixed sample of them, without any that is scored."""
    reading = PredictOptions(files=options.unlabelled_files, encoding=options.encoding)
    texts: set[str] = set()
    for path in find_files(options.unlabelled_files, "unlabelled_files") if options.unlabelled_files else ():
        source = file_source(path, reading, task.columns)
        for column in text_columns(rows_of(source, reading, task.columns), reading, task.columns):
            rows = (row for row in rows_of(source, reading, task.columns) if not row.is_blank())
            found = itertools.chain(
                texts, (tidy(text_in(row.cell(column.name))[:LONGEST_UNLABELLED]) for row in rows)
            )
            texts = set(
                heapq.nsmallest(2 * MOST_UNLABELLED, found, key=lambda text: zlib.crc32(text.encode()))
            )
    texts -= {"", *(example.texts[0] for example in task.train + task.held_out)}
    if options.unlabelled_files and not texts:
        raise RecipeError("--unlabelled_files holds no text that the labelled files lack. Name other text.")
    return tuple(sorted(texts, key=lambda text: (zlib.crc32(text.encode()), text))[:MOST_UNLABELLED])


def _strata(task: Task) -> list[Hashable]:
    """An example's rarest class, or its part of a scale."""
    if task.kind == "regression":
        cuts = statistics.quantiles([example.labels[0] for example in task.train], n=SCALE_STRATA)
        return [bisect.bisect(cuts, example.labels[0]) for example in task.train]
    return [
        min(((task.sizes[x], x) for x in task.classes_of(example)), default=None) for example in task.train
    ]


def _describe(task: Task, label: str, unused: list[Column]) -> None:
    if task.kind == "regression":
        values = [example.labels[0] for example in task.train]
        labels = f"{min(values):g} to {max(values):g}"
    else:
        shown = [f"{name:.40} ({size:,})" for name, size in task.sizes.most_common(SHOWN_CLASSES)]
        labels = (
            f"{count(len(task.sizes), 'label')}: {', '.join(shown)}{', ...' * (len(task.sizes) > len(shown))}"
        )
    log.info(f"Task: {task.kind} of '{label}' from {' and '.join(map(repr, task.columns))}, with {labels}.")
    if names := [column.name for column in unused if column.filled and not column.holds_lists]:
        log.info(f"Not used: {', '.join(names[:20])}.")
    scored = len(task.held_out) - len(task.copies)
    how = f"{len(set(task.folds))}-fold cross-validation" if task.is_cross_validated else f"{scored:,} others"
    log.info(f"{count(len(task.train), 'example')} to train on, and {how} to score by {task.metric}.")
    if task.copies:
        log.info(f"{len(task.copies):,} more copy a training example, and do not count.")
    if unseen := {name for example in task.held_out for name in task.classes_of(example)} - set(task.sizes):
        log.warning(f"Held-out labels that training lacks count as errors: {', '.join(sorted(unseen)[:5])}.")
    if task.kind == "tagging" and all(name.isdecimal() for name in task.classes):
        log.warning(
            "The tags are numbers, so only accuracy is scored. For entity F1, name them in order with "
            "--label_names, as in O B-PER I-PER."
        )
