"""A labelled task: its kind, and its checked examples."""

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.corpus.readers.decoding import tidy
from mlm_recipe.corpus.readers.records import SAMPLED_RECORDS, named_column
from mlm_recipe.corpus.shards import text_hash
from mlm_recipe.finetune.labels import (
    Label,
    are_flags,
    is_minus_one_a_label,
    label_value,
    number_in,
    task_kind,
    usual_spellings,
)
from mlm_recipe.finetune.records import Placed, find_columns, task_records
from mlm_recipe.messages import RecipeError, count, log


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, a pair, or the words to tag
    labels: tuple[Any, ...]  # one, or one for each word; the several classes of a text are one tuple


@dataclass(frozen=True)
class Task:
    kind: str
    train: list[Example]
    held_out: list[Example]
    columns: tuple[str, ...] = ()  # of the texts

    @property
    def classes(self) -> list[str]:
        """Those of the training examples. A held-out label outside them can only be got wrong."""
        return [] if self.kind == "regression" else sorted(self.classes_in(self.train))

    def by_example(self, guesses: Iterable[Any]) -> list[list[Any]]:
        """Shares out one guess for each held-out label."""
        left = iter(guesses)
        return [list(itertools.islice(left, len(example.labels))) for example in self.held_out]

    def classes_in(self, examples: list[Example]) -> set[str]:
        return {
            x for each in examples for x in (each.labels[0] if self.kind == "multi_label" else each.labels)
        }


def load_task(options: FinetuneOptions) -> Task:
    train, held_out = task_records(options)
    texts, column = find_columns([record for _, record in train[:SAMPLED_RECORDS]], options, train[0][0])
    is_tagged = isinstance(train[0][1].get(texts[0]), list)
    sides = [_examples(records, texts, column) for records in (train, held_out)]
    sides = _labelled(sides, is_tagged, options.minus_one)
    if held_out and not sides[1]:
        raise RecipeError(
            f"No held-out example has a label in '{column}', so none can be scored. Give --eval_files a "
            "labelled file, or leave it out to hold out a tenth of the training examples."
        )
    if not held_out:
        is_held_out = [text_hash(" ".join(example.texts)) % 10 == 0 for example in sides[0]]
        sides = [
            [each for each, flag in zip(sides[0], is_held_out, strict=True) if flag == wanted]
            for wanted in (False, True)
        ]
    if not all(sides):
        raise RecipeError(
            f"Too few examples have a label in '{column}' to train and score. Check --eval_files."
        )
    firsts = [example.labels[0] for example in sides[0]]
    kind = task_kind(options.task, is_tagged, firsts, column)
    is_flags = kind == "multi_label" and are_flags(firsts)

    def typed(example: Example) -> Example:
        values = (label_value(each, kind, column, options.label_names, is_flags) for each in example.labels)
        return example._replace(labels=tuple(values))

    limits = (options.max_train_samples, options.max_eval_samples)
    sides = _spelt_alike([[*map(typed, side)] for side in sides], kind)
    task = Task(kind, _sample(sides[0], limits[0]), _sample(sides[1], limits[1]), tuple(texts))
    _describe(task, texts, column)
    return task


def _spelt_alike(sides: list[list[Example]], kind: str) -> list[list[Example]]:
    """A class is the same in any case."""
    if kind not in ("classification", "multi_label"):
        return sides

    def names(example: Example) -> tuple[str, ...]:
        return example.labels[0] if kind == "multi_label" else example.labels

    train, held_out = (usual_spellings(x for each in side for x in names(each)) for side in sides)
    spellings = held_out | train

    def respelt(example: Example) -> Example:
        labels = tuple(sorted({spellings[name.casefold()] for name in names(example)}))
        return example._replace(labels=(labels,) if kind == "multi_label" else labels)

    return [list(map(respelt, side)) for side in sides]


def _cell(value: Any) -> str:
    return "" if value is None or value != value else str(value).strip()


def _examples(records: list[Placed], texts: list[str], label: str) -> list[Example]:
    examples = []
    for place, record in records:
        keys = [named_column(record, [name]) for name in (*texts, label)]
        if None in keys:
            raise RecipeError(f"{place}, has no '{[*texts, label][keys.index(None)]}'. Mend it.")
        *values, answer = (record[str(key)] for key in keys)
        labels: tuple[Label, ...]
        if answer is None:
            continue
        if has_words := isinstance(values[0], list):
            if not isinstance(answer, list) or len(answer) != len(values[0]):
                raise RecipeError(f"{place}, has a list of words, and needs a label: one for each. Mend it.")
            values, labels = values[0], tuple(map(_cell, answer))
        else:
            labels = (tuple(map(_cell, answer)) if isinstance(answer, list) else _cell(answer),)
        example = Example(tuple(tidy("" if text is None else str(text)) for text in values), labels)
        if "" not in labels and (any if has_words else all)(example.texts):
            examples.append(example)
    if skipped := len(records) - len(examples):
        log.warning(f"Skipped {count(skipped, 'example')} with no text or no label.")
    return examples


def _labelled(sides: list[list[Example]], is_tagged: bool, minus_one: str) -> list[list[Example]]:
    """The training and held-out examples, without those that a data set marks as having no label."""
    is_label = minus_one == "label" or (
        minus_one == "auto" and is_minus_one_a_label([x for each in sides[0] for x in each.labels])
    )
    found = {x for side in sides for each in side for x in each.labels}
    marks = {x for x in found if not is_label and number_in(x) == -1}
    # A dash is also a tag for punctuation, and the opposite of a plus.
    marks |= set() if is_tagged or "+" in found else {"-"} & found
    kept = [[each for each in side if not marks.issuperset(each.labels)] for side in sides]
    for name, side, rest in zip(("training", "held-out"), sides, kept, strict=True):
        if (rest or name == "training") and len(rest) < len(side):
            log.warning(
                f"Left out {count(len(side) - len(rest), f'unlabelled {name} example')}, marked "
                f"{' or '.join(sorted(marks))}."
                + (" If -1 is a label, set --minus_one label." if marks - {"-"} else "")
            )
    return kept


def _sample(examples: list[Example], most: int | None) -> list[Example]:
    return random.Random(0).sample(examples, most) if most and most < len(examples) else examples


def _describe(task: Task, texts: list[str], label: str) -> None:
    classes = set(task.classes)
    if task.kind != "regression" and len(classes) < 2:
        raise RecipeError(
            f"Every training example has the same '{label}', so there is nothing to learn. Add others."
        )
    log.info(
        f"Task: {task.kind} of '{label}'{f' ({len(classes)} labels)' if classes else ''} from "
        f"{' and '.join(texts)}; {count(len(task.train), 'example')} to train on and {len(task.held_out):,} "
        "to score."
    )
    if unseen := classes and task.classes_in(task.held_out) - classes:
        log.warning(f"Held-out labels that training lacks count as errors: {', '.join(sorted(unseen)[:5])}.")
    if task.kind == "tagging" and all(name.isdecimal() for name in classes):
        log.warning(
            "The tags are numbers, so only accuracy is scored. For entity F1, name them in order with "
            "--label_names, as in O B-PER I-PER."
        )
    trained = {example.texts for example in task.train}
    if (shared := sum(example.texts in trained for example in task.held_out)) > len(task.held_out) / 10:
        log.warning(f"{count(shared, 'held-out example')} are also trained on, which flatters the scores.")
