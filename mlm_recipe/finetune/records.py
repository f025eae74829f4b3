"""Finds a labelled task's records, in files or on the Hub, and the columns that matter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.corpus.readers.hub_splits import load_splits
from mlm_recipe.corpus.readers.labelled import read_records
from mlm_recipe.corpus.readers.locating import HELD_OUT_SPLITS, find_files
from mlm_recipe.corpus.readers.records import USUAL_COLUMNS, choose_column, named_column
from mlm_recipe.messages import RecipeError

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
Placed = tuple[str, Mapping[str, Any]]  # where a record is, and the record


def task_files(folder: Path) -> dict[str, list[str]]:
    """The first of a folder's train, dev and test files is trained on, and the next is scored."""
    splits = [sorted(map(str, folder.glob(f"{name}*.*"))) for name in ("train", "dev", "valid", "test")]
    if len(found := [files for files in splits if files]) < 2:
        raise RecipeError(f"The task {folder} needs two files named train, dev or test, such as train.jsonl.")
    return {"train_files": found[0], "eval_files": found[1]}


def task_records(options: FinetuneOptions) -> tuple[list[Placed], list[Placed]]:
    def from_files(patterns: list[str] | None, key: str) -> list[Placed]:
        columns = [*filter(None, (options.label_column, options.text_column)), *USUAL_COLUMNS, *LABELS]
        records = [
            (f"{path}, line {line}", record)
            for path in (find_files(patterns, key) if patterns else ())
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
    train, scored = load_splits(name, config, options, (*HELD_OUT_SPLITS, "validation_matched", "test"))
    if not len(train):
        raise RecipeError(f"No examples were found in '{name}'. Check train_split.")
    return _from_hub(train, name), held_out or _from_hub(scored, name)


def hub_task(name: str, config: str | None) -> tuple[str, str | None]:
    short = name.lower().removeprefix("glue/").replace("-", "")
    if Path(name).exists() or short not in ("glue", *GLUE):
        return name, config
    return "nyu-mll/glue", config if short == "glue" else short


def _from_hub(dataset: Any, name: str) -> list[Placed]:
    """With classes by name. A data set numbers an unlabelled example -1."""
    if dataset is None:
        return []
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


def _column(
    names: Sequence[str], options: FinetuneOptions, flag: str, usual: Sequence[str], where: str
) -> str | None:
    asked = getattr(options, flag)
    if (found := named_column(names, [asked] if asked else usual)) is None and asked:
        raise RecipeError(f"{where} has no column '{asked}'. Set --{flag} to one of: {', '.join(names)}.")
    return found


def _names(sample: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for record in sample for key in record))


def text_columns(sample: Sequence[Mapping[str, Any]], options: FinetuneOptions, where: str) -> list[str]:
    """One, or two for pairs."""
    names = _names(sample)
    label = _column(names, options, "label_column", LABELS, where)
    first = _column(names, options, "text_column", WORDS, where)
    second = _column(names, options, "text_pair_column", (), where)
    for pair in ([named_column(names, [name]) for name in usual] for usual in PAIRS):
        if all(pair) and not second and first in (None, pair[0]):
            first, second = pair
    first = first or choose_column(
        [{k: v for k, v in r.items() if k not in (label, second)} for r in sample], None, where
    )
    return [first, *([second] if second else [])]


def find_columns(
    sample: list[Mapping[str, Any]], options: FinetuneOptions, place: str
) -> tuple[list[str], str]:
    names, where = _names(sample), place.rpartition(",")[0]
    texts, label = (
        text_columns(sample, options, where),
        _column(names, options, "label_column", LABELS, where),
    )
    if label is None and len(others := [name for name in names if name not in (*texts, "id", "idx")]) == 1:
        label = others[0]
    if label is None:
        raise RecipeError(f"Which column of {where} is the label: {', '.join(names)}? Set --label_column.")
    return texts, label
