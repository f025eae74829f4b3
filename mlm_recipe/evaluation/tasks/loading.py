"""A labelled task: its kind, and its checked examples."""

import math
import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlm_recipe.config.command_options import FinetuneOptions
from mlm_recipe.corpus.readers.decoding import tidy
from mlm_recipe.corpus.readers.records import SAMPLED_RECORDS, named_column
from mlm_recipe.corpus.splitting import text_hash
from mlm_recipe.evaluation.tasks.records import Placed, find_columns, task_records
from mlm_recipe.messages import RecipeError, count, log

MOST_NUMBERED_CLASSES = 200


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, a pair, or the words to tag
    labels: tuple[Any, ...]  # one, or one for each word


@dataclass(frozen=True)
class Task:
    kind: str
    train: list[Example]
    held_out: list[Example]

    @property
    def classes(self) -> list[str]:
        """Those of the training examples. A held-out label outside them can only be got wrong."""
        return [] if self.kind == "regression" else sorted({x for each in self.train for x in each.labels})


def load_task(options: FinetuneOptions) -> Task:
    train, held_out = task_records(options)
    texts, label = find_columns([record for _, record in train[:SAMPLED_RECORDS]], options, train[0][0])
    train_examples, held_out_examples = (_examples(records, texts, label) for records in (train, held_out))
    is_tagged = isinstance(train[0][1].get(texts[0]), list)
    if not held_out:
        is_held_out = [text_hash(" ".join(example.texts)) % 10 == 0 for example in train_examples]
        held_out_examples = [each for each, flag in zip(train_examples, is_held_out, strict=True) if flag]
        train_examples = [each for each, flag in zip(train_examples, is_held_out, strict=True) if not flag]
    if not train_examples or not held_out_examples:
        raise RecipeError(
            f"Too few examples have a label in '{label}' to train and score. Check --eval_files."
        )
    kind = _kind(options.task, is_tagged, train_examples)
    sides = [
        _sample(_typed(examples, kind, label), most)
        for examples, most in (
            (train_examples, options.max_train_samples),
            (held_out_examples, options.max_eval_samples),
        )
    ]
    task = Task(kind, *sides)
    _describe(task, texts, label)
    return task


def _examples(records: list[Placed], texts: list[str], label: str) -> list[Example]:
    examples = []
    for place, record in records:
        keys = [named_column(record, [name]) for name in (*texts, label)]
        if None in keys:
            raise RecipeError(f"{place}, has no '{[*texts, label][keys.index(None)]}'. Mend it.")
        *values, answer = (record[str(key)] for key in keys)
        if (isinstance(values[0], list) != isinstance(answer, list | None) and answer is not None) or (
            isinstance(answer, list) and len(answer) != len(values[0])
        ):
            raise RecipeError(
                f"{place}, needs one label for a text, or one for each of a list of words. Mend it."
            )
        words, answers = (values[0], answer) if isinstance(answer, list) else (values, [answer])
        labels = tuple("" if each is None or each != each else str(each).strip() for each in answers)
        example = Example(tuple(tidy("" if text is None else str(text)) for text in words), labels)
        if all(labels) and (any if isinstance(answer, list) else all)(example.texts):
            examples.append(example)
    if skipped := len(records) - len(examples):
        log.warning(f"Skipped {count(skipped, 'example')} with no text or no label.")
    return examples


def _number(text: str) -> float | None:
    """Also as a spreadsheet writes it, with a decimal comma."""
    try:
        value = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text.replace("\u2212", "-")))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _kind(asked: str, is_tagged: bool, examples: list[Example]) -> str:
    if asked != "auto" and (asked == "tagging") != is_tagged:
        raise RecipeError(
            f"task {asked} does not suit these examples: tagging, and only that, has lists of words."
        )
    if asked != "auto" or is_tagged:
        return "tagging" if is_tagged else asked
    numbers = [_number(example.labels[0]) for example in examples]
    known = {number for number in numbers if number is not None}
    is_scale = len(known) > MOST_NUMBERED_CLASSES or not all(number.is_integer() for number in known)
    return "regression" if is_scale and numbers.count(None) < len(numbers) / 2 else "classification"


def _typed(examples: list[Example], kind: str, column: str) -> list[Example]:
    def typed(label: str) -> Any:
        number = None if kind == "tagging" else _number(label)
        if kind == "regression" and number is None:
            raise RecipeError(
                f"'{label}' in '{column}' is not a number. Mend it, or set --task classification."
            )
        if kind == "regression":
            return number
        return label if kind == "tagging" else label.casefold() if number is None else f"{number:.15g}"

    return [example._replace(labels=tuple(map(typed, example.labels))) for example in examples]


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
    if unseen := classes and {x for each in task.held_out for x in each.labels} - classes:
        log.warning(f"Held-out labels that training lacks count as errors: {', '.join(sorted(unseen)[:5])}.")
    trained = {example.texts for example in task.train}
    if (shared := sum(example.texts in trained for example in task.held_out)) > len(task.held_out) / 10:
        log.warning(f"{count(shared, 'held-out example')} are also trained on, which flatters the scores.")
