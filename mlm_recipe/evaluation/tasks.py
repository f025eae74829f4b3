"""A labelled task, from files or the Hub."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlm_recipe.config.command_options import FinetuneOptions
from mlm_recipe.corpus.reading.decoding import tidy
from mlm_recipe.corpus.reading.labelled import CONLL_SUFFIXES, read_records
from mlm_recipe.corpus.reading.locating import HELD_OUT_SPLITS, find_files
from mlm_recipe.corpus.reading.records import SAMPLED_RECORDS, USUAL_COLUMNS, choose_column, named_column
from mlm_recipe.corpus.reading.sources import load_splits
from mlm_recipe.corpus.survey import text_hash
from mlm_recipe.messages import RecipeError, count, log

GLUE = ("cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "qnli", "rte", "wnli")
PAIRS = [
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
]
PAIRS += [("question1", "question2"), ("text1", "text2"), ("text_a", "text_b"), ("sentence_a", "sentence_b")]
WORDS = ("tokens", "words")
LABELS = (
    "label",
    "labels",
    "ner_tags",
    "tags",
    "upos",
    "pos_tags",
    "target",
    "score",
    "class",
    "category",
    "sentiment",
)
MOST_NUMBERED_CLASSES = 200
Placed = tuple[str, Mapping[str, Any]]  # where a record is, and the record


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


def task_files(folder: Path) -> dict[str, list[str]]:
    """The first of a folder's train, dev and test files is trained on, and the next is scored."""
    splits = [sorted(map(str, folder.glob(f"{name}*.*"))) for name in ("train", "dev", "valid", "test")]
    if len(found := [files for files in splits if files]) < 2:
        raise RecipeError(f"The task {folder} needs two files named train, dev or test, such as train.jsonl.")
    return {"train_files": found[0], "eval_files": found[1]}


def load_task(options: FinetuneOptions) -> Task:
    train, held_out = _records(options)
    texts, label = _columns([record for _, record in train[:SAMPLED_RECORDS]], options, train[0][0])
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


def _records(options: FinetuneOptions) -> tuple[list[Placed], list[Placed]]:
    def from_files(patterns: list[str] | None, key: str) -> list[Placed]:
        columns = [*filter(None, (options.label_column, options.text_column)), *USUAL_COLUMNS, *LABELS]
        records = [
            (f"{path}, line {line}", record)
            for path in (find_files(patterns, key, CONLL_SUFFIXES) if patterns else ())
            for line, record in read_records(path, options.encoding, columns)
        ]
        if patterns and not records:
            raise RecipeError(f"No examples were found in {', '.join(patterns)}. Check {key}.")
        return records

    if bool(options.train_files) == bool(options.dataset_name):
        raise RecipeError("Name the task with either --train_files or --dataset_name.")
    held_out = from_files(options.eval_files, "eval_files")
    if not options.dataset_name:
        return from_files(options.train_files, "train_files"), held_out
    name, config = hub_task(options.dataset_name, options.dataset_config_name)
    splits = load_splits(name, config)
    if "train" not in splits or not len(splits["train"]):
        raise RecipeError(f"'{name}' has no train split, only {', '.join(splits)}. Pass files instead.")
    scored = next(
        (split for split in (*HELD_OUT_SPLITS, "validation_matched", "test") if split in splits), None
    )
    return _from_hub(splits["train"], name), held_out or (_from_hub(splits[scored], name) if scored else [])


def hub_task(name: str, config: str | None) -> tuple[str, str | None]:
    short = name.lower().removeprefix("glue/").replace("-", "")
    if Path(name).exists() or short not in ("glue", *GLUE):
        return name, config
    return "nyu-mll/glue", config if short == "glue" else short


def _from_hub(dataset: Any, name: str) -> list[Placed]:
    """With classes by name. A data set numbers an unlabelled example -1."""
    kinds = {key: getattr(kind, "feature", kind) for key, kind in dataset.features.items()}
    classes = {key: [*kind.names, None] for key, kind in kinds.items() if hasattr(kind, "names")}

    def named(key: str, value: Any) -> Any:
        if key not in classes or value is None:
            return value
        return [classes[key][index] for index in value] if isinstance(value, list) else classes[key][value]

    rows = enumerate(dataset, start=1)
    return [
        (f"{name}, row {number}", {key: named(key, value) for key, value in row.items()})
        for number, row in rows
    ]


def _columns(sample: list[Mapping[str, Any]], options: FinetuneOptions, place: str) -> tuple[list[str], str]:
    names, where = list(dict.fromkeys(key for record in sample for key in record)), place.rpartition(",")[0]

    def column(asked: str | None, usual: Sequence[str], flag: str) -> str | None:
        if (found := named_column(names, [asked] if asked else usual)) is None and asked:
            raise RecipeError(f"{where} has no column '{asked}'. Set --{flag} to one of: {', '.join(names)}.")
        return found

    label = column(options.label_column, LABELS, "label_column")
    first, second = (
        column(options.text_column, WORDS, "text_column"),
        column(options.text_pair_column, (), "text_pair_column"),
    )
    for pair in ([named_column(names, [name]) for name in usual] for usual in PAIRS):
        if all(pair) and not second and first in (None, pair[0]):
            first, second = pair
    first = first or choose_column(
        [{k: v for k, v in r.items() if k not in (label, second)} for r in sample], None, where
    )
    if (
        label is None
        and len(others := [name for name in names if name not in (first, second, "id", "idx")]) == 1
    ):
        label = others[0]
    if label is None:
        raise RecipeError(f"Which column of {where} is the label: {', '.join(names)}? Set --label_column.")
    return [first, *([second] if second else [])], label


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
