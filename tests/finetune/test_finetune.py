import json
import random
import shutil
from pathlib import Path

import pytest
from mlm_recipe.finetune.encoding import word_sequences
from mlm_recipe.finetune.loading import Example, load_task
from mlm_recipe.finetune.records import hub_task, task_files
from safetensors.torch import load_file, save_file

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.finetune import probing
from tests.helpers import SHARED, needs_shared
from tests.models.test_adapting import save_stock

pytestmark = pytest.mark.slow

pytest.importorskip("evaluate")


def write_task(kind, folder="."):
    """Labels that follow from which words are there."""
    Path(folder).mkdir(exist_ok=True)
    for name, size in (("train", 300), ("dev", 60)):
        rng, records = random.Random(name), []
        for _ in range(size):
            numbers = [rng.randrange(8) for _ in range(5)]
            words, low = [f"w{n}" for n in numbers], sum(n < 4 for n in numbers)
            records.append(
                {
                    "classification": {"text": " ".join(words), "label": "low" if low > 2 else "high"},
                    "pairs": {"sentence1": words[0], "sentence2": words[1], "label": int(numbers[1] < 4)},
                    "multi_label": {
                        "text": " ".join(words),
                        "labels": [n for n in (0, 1, 2) if n in numbers],
                    },
                    "regression": {"text": " ".join(words), "label": low / 2},
                    "tagging": {"tokens": words, "ner_tags": ["B-LOW" if n < 3 else "O" for n in numbers]},
                }[kind]
            )
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"train_files": f"{folder}/train.jsonl", "eval_files": f"{folder}/dev.jsonl"}


@pytest.mark.parametrize("mode", ["full", "probe"])
@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("classification", "accuracy"),
        ("pairs", "accuracy"),
        ("multi_label", "micro_f1"),
        ("regression", "spearman"),
        ("tagging", "entity_f1"),
    ],
)
def test_each_kind_of_task_is_learned(command, tokenizer, monkeypatch, kind, metric, mode):
    monkeypatch.setattr(probing, "STEPS", 300)
    save_stock("modernbert", tokenizer)
    found = command(
        "finetune",
        "origin",
        "--json",
        **write_task(kind),
        mode=mode,
        seeds=2,
        num_train_epochs=3,
        learning_rate=0.005,
    ).json
    assert found["metric"] == metric and found["model"][metric]["mean"] > 0.75 > found["majority"][metric]
    assert len(found["untrained"][metric]["values"]) == 2 and found["model"][metric]["std"] < 0.15
    assert found["tfidf"][metric] > 0.6
    gain = found["model"][metric]["mean"] - found["tfidf"][metric]
    assert found["against"]["tfidf"]["gain"] == pytest.approx(gain, abs=1e-6)


def test_a_model_below_its_baseline_is_told_so(command, tokenizer):
    save_stock("bert", tokenizer)
    shutil.copytree("origin", "blind")
    weights = load_file("blind/model.safetensors")
    save_file({name: 0 * each for name, each in weights.items()}, "blind/model.safetensors")
    keys = write_task("classification") | {"mode": "probe", "seeds": 6, "controls": False}
    shown = command("finetune", "blind", **keys, baseline="origin").out
    assert "worse than the baseline" in shown and "worse than TF-IDF" in shown and "taken for" in shown
    outcome = command("finetune", "blind", **keys, baseline="./missing")
    assert outcome.code and "missing" in outcome.err and "seed 0" not in outcome.err


def test_the_same_seed_gives_the_same_scores_and_the_control_is_untrained(command, tokenizer):
    save_stock("bert", tokenizer)
    keys = write_task("regression") | {"seeds": 1, "num_train_epochs": 0.5}
    first, second = (command("finetune", "origin", "--json", **keys).json for _ in range(2))
    assert first == second and first["model"] != first["untrained"]
    assert "from one seed" in command("finetune", "origin", **keys).out


def test_metrics_of_worked_examples():
    from mlm_recipe.finetune.metrics import task_scores

    found = task_scores("classification", [["a"], ["a"], ["b"], ["b"]], [["a"], ["b"], ["b"], ["b"]])
    assert found == pytest.approx(
        {"accuracy": 0.75, "macro_f1": (2 / 3 + 0.8) / 2, "matthews_correlation": 3**-0.5}
    )
    found = task_scores("multi_label", [[("a", "b")], [()], [("a",)]], [[("a",)], [()], [("a", "c")]])
    assert found == pytest.approx({"micro_f1": 4 / 6, "macro_f1": 1 / 3, "exact_match": 1 / 3})
    found = task_scores("regression", [[1], [2], [9]], [[1], [2], [3]])
    assert (found["spearman"], found["mean_squared_error"]) == pytest.approx((1, 12))
    guessed, right = (
        [["B-X", "I-X", "O", "I-Y"], ["I-Y", "B-Y"]],
        [["B-X", "I-X", "I-X", "B-Y"], ["B-Y", "B-Y"]],
    )
    assert task_scores("tagging", guessed, right) == pytest.approx({"entity_f1": 0.75, "accuracy": 0.5})


def test_every_word_of_a_long_sentence_is_scored(tokenizer):
    words = (*(f"w{n}" for n in range(20)), "\u200b")
    rows = list(word_sequences([words] * 2, tokenizer, 8, is_causal=False))
    assert [row.ids[at] for row in rows for at in row.words] == [*range(6, 26), tokenizer.unk_token_id] * 2
    assert [row.first_label for row in rows] == [0, 6, 12, 18, 21, 27, 33, 39]


def task_of(name, text, **keys):
    Path(name).write_bytes(text.encode("utf-8-sig"))
    return load_task(FinetuneOptions(train_files=[name], eval_files=[name], **keys))


TAGGED = [Example(("#", "Oslo"), ("O", "B-LOC")), Example(("do", "n't"), ("O", "O"))]
REST = "\t_" * 6


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "#\tO\r\nOslo\tB-LOC\r\n\t\r\ndo\tO\r\nn't\tO"),
        ("a.txt", "-DOCSTART- -X- O\n\n# SYM O\nOslo NNP B-LOC\n\n\ndo VB O\nn't RB O\n"),
        ("a.tsv", "#\tO\nOslo\tB-LOC\n\ndo\tO\nn't\tO\n"),
        (
            "a.conllu",
            f"# text = # Oslo\n1\t#\t_\tO{REST}\n2\tOslo\t_\tB-LOC{REST}\n\n1-2\tdon't\t_\t_{REST}\n"
            f"1\tdo\t_\tO{REST}\n1.1\tit\t_\tO{REST}\n2\tn't\t_\tO{REST}\n",
        ),
        ("a.tsv", "# from the news\n#\tO\nOslo\tB-LOC\n\n# id = 2\ndo\tO\nn't\tO\n"),
        ("a.tsv", "#\tsite\t[2009]\n1\t#\tO\tO\n2\tOslo\tB-LOC\tO\n\n1\tdo\tO\tB-X\n2\tn't\tO\tO\n"),
        ("a.iob2", "# newdoc\n1\t#\tO\t-\n2\tOslo\tB-LOC\tfirst\n\n1\tdo\tO\t-\n2\tn't\tO\t-"),
    ],
    ids=range(7),
)
def test_tagged_files_as_they_are_published(name, text):
    assert task_of(name, text).train == TAGGED


def labelled_with(labels, column="label", **keys):
    records = (json.dumps({"text": f"w{n}", column: label}) for n, label in enumerate(labels))
    return task_of("a.jsonl", "\n".join(records), **keys)


@pytest.mark.parametrize(
    ("labels", "keys", "kept"),
    [
        ([0, -1, 1, 2], {}, ["0", "1", "2"]),
        (["yes", "-", "no"], {}, ["yes", "no"]),
        ([0.5, -1.0, 4], {}, [0.5, 4]),
        ([0.5, -1, -0.5], {}, [0.5, -1, -0.5]),
        ([-1, 1], {}, ["-1", "1"]),
        (["+", "-"], {}, ["+", "-"]),
        ([-1, 0, 1], {"minus_one": "label"}, ["-1", "0", "1"]),
        ([1, -1, 0], {"label_names": ["no", "yes"]}, ["yes", "no"]),
        (["1,10", "7"], {"column": "labels"}, [("1", "10"), ("7",)]),
        (["1,10", "7"], {"task": "multi_label"}, [("1", "10"), ("7",)]),
        (["1,10", "7"], {"task": "regression"}, [1.1, 7]),
        (["joy, Fear", "joy", "Fear"], {}, [("Fear", "joy"), ("joy",), ("Fear",)]),
        (["arts, crafts", "sport"], {}, ["arts, crafts", "sport"]),
        ([["b", "a"], [], ["a"]], {}, [("a", "b"), (), ("a",)]),
        ([[0, 1, 1], [1, 0, 0]], {}, [("1", "2"), ("0",)]),
    ],
)
def test_what_labels_mean(labels, keys, kept):
    assert [example.labels[0] for example in labelled_with(labels, **keys).train] == kept


def test_unlabelled_examples_are_counted_and_never_scored(command):
    labelled_with([0, -1, 1, -1])
    Path("test.jsonl").write_text('{"text": "a", "label": -1}\n')
    outcome = command("finetune", "unread", train_files="a.jsonl", eval_files="test.jsonl")
    assert outcome.code and "2 unlabelled training examples" in outcome.err
    assert "No held-out example has a label" in outcome.err


def test_numbered_tags_get_entity_f1_with_names_and_else_a_note(command, tokenizer):
    save_stock("bert", tokenizer)
    Path("a.jsonl").write_text('{"tokens": ["w1", "w2"], "ner_tags": [0, 1]}\n' * 2)
    words = ["finetune", "origin", "--json", "--train_files", "a.jsonl", "--eval_files", "a.jsonl"]
    plain, named = command(*words, seeds=1), command(*words, "--label_names", "O", "B-X", seeds=1)
    assert (plain.json["metric"], named.json["metric"]) == ("accuracy", "entity_f1")
    assert "--label_names" in plain.err and "--label_names" not in named.err


def test_tables_as_spreadsheets_save_them():
    task = task_of(
        "a.csv", "Scores;;\r\nSentence1;Sentence2;Score\r\nNA;b;3,5\r\nc;d;\r\ne;f;2\r\n;;\r\nTotal;;5,5\r\n"
    )
    assert (task.kind, task.train) == (
        "regression",
        [Example(("NA", "b"), (3.5,)), Example(("e", "f"), (2.0,))],
    )
    assert task_of("a.tsv", 'review\tmood\n"Well it is fine\tGood \nb\tgood\nc\t1.0\nd\t1\n').classes == [
        "1",
        "Good",
    ]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "text,x,y\na,1,2\n", ["--label_column", "x, y"]),
        ("a.csv", "text,label\na,1\nb,1\n", ["same 'label'"]),
        ("a.csv", "text,label\na,1.5\nb,2.5\nc,high\n", ["'high'", "not a number"]),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}\n' * 2, ["line 1", "one for each"]),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', ["line 2", "'label'"]),
        ("a.conll", "a\tO\nb\n", ["line 2"]),
        ("a.jsonl", "", ["No examples"]),
        ("a.tsv", "text\tlabel\na\t3,7\nb\t1\n", ["'3,7'", "--task multi_label", "--task regression"]),
    ],
    ids=range(8),
)
def test_a_bad_task_is_refused(command, name, text, words):
    Path(name).write_text(text)
    command("finetune", "unread", train_files=name, eval_files=name).refuses(*words)


def test_a_data_set_gives_its_class_names_and_its_validation_split(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    text, label = datasets.Value("string"), datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features({"premise": text, "hypothesis": text, "label": label})
    for split, labels in (("train", [0, 1, -1]), ("validation", [1, 1, 0]), ("test", [-1] * 3)):
        columns = {"premise": [split] * 3, "hypothesis": list("abc"), "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"set/{split}.parquet")
    task = load_task(FinetuneOptions(dataset_name="set"))
    assert task.classes == ["no", "yes"] and task.held_out[0] == Example(("validation", "a"), ("yes",))
    assert (
        hub_task("SST-2", None)
        == hub_task("glue", "sst2")
        == hub_task("glue/sst2", None)
        == ("nyu-mll/glue", "sst2")
    )


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [
        ("sst2", "classification", (6920, 872, 2)),
        ("trec", "classification", (5452, 500, 6)),
        ("cola", "classification", (8551, 1043, 2)),
        ("stsb", "regression", (5749, 1500, 0)),
        ("ud_ewt", "tagging", (2001, 2077, 17)),
        ("wnut17", "tagging", (3394, 1009, 13)),
        ("uner_ewt", "tagging", (2001, 2077, 7)),
    ],
)
def test_the_shared_tasks_have_their_published_sizes(name, kind, sizes):
    task = load_task(FinetuneOptions(**task_files(SHARED / "data/tasks" / name)))
    assert (task.kind, (len(task.train), len(task.held_out), len(task.classes))) == (kind, sizes)
