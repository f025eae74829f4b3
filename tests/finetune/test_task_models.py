"""What `finetune --output_dir` saves, judged by stock pipelines, and `predict`."""

import json
from pathlib import Path

import pytest
import yaml
from transformers import pipeline

from mlm_recipe.finetune import predicting
from mlm_recipe.publishing.upload import files_to_upload
from tests.finetune.test_finetune import write_task
from tests.helpers import snapshot
from tests.models.test_adapting import save_stock
from tests.processes import launched

pytestmark = pytest.mark.slow
pytest.importorskip("evaluate")

QUICK = {"seeds": 1, "controls": False, "num_train_epochs": 3, "learning_rate": 0.003, "output_dir": "task"}


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def piped(kind, records):
    """A stock pipeline's guesses, and the right answers."""
    if kind == "tagging":
        tagger, guesses = pipeline("token-classification", "task", ignore_labels=[]), []
        for words in (record["tokens"] for record in records):
            pieces, starts = (
                tagger(" ".join(words)),
                [len(" ".join([*words[:n], ""])) for n in range(len(words))],
            )
            guesses.append([next(x["entity"] for x in pieces if x["end"] > start) for start in starts])
        return guesses, [record["ner_tags"] for record in records]
    texts = [x.get("text") or {"text": x["sentence1"], "text_pair": x["sentence2"]} for x in records]
    found = pipeline("text-classification", "task", truncation=True, top_k=None)(texts)
    if kind == "multi_label":
        guesses = [[sorted(x["label"] for x in each if x["score"] > 0.5)] for each in found]
        return guesses, [[list(map(str, record["labels"]))] for record in records]
    key, typed = ("score", float) if kind == "regression" else ("label", str)
    return [[each[0][key]] for each in found], [[typed(record["label"])] for record in records]


@pytest.mark.parametrize(
    ("kind", "model_type", "pieces"),
    [
        ("classification", "modernbert", None),
        ("pairs", "bert", None),
        ("multi_label", "distilbert", None),
        ("regression", "roberta", None),
        ("tagging", "modernbert", "bpe"),
        ("tagging", "modernbert", "unigram"),
    ],
)
def test_a_stock_pipeline_and_predict_reproduce_the_reported_scores(
    command, tokenizer, trained_tokenizers, monkeypatch, kind, model_type, pieces
):
    from mlm_recipe.finetune.metrics import task_scores

    save_stock(model_type, trained_tokenizers[pieces] if pieces else tokenizer)
    results = command("finetune", "origin", "--json", **write_task(kind), **QUICK).json
    guesses, right = piped(kind, lines_of("dev.jsonl"))
    assert task_scores(results["task"], guesses, right) == pytest.approx(results["saved"], abs=2e-3)
    assert results["saved"][results["metric"]] > results["majority"][results["metric"]]

    monkeypatch.setattr(predicting, "TEXTS_AT_ONCE", 7)
    predicted = command("predict", "task", files="dev.jsonl").lines
    assert [line["index"] for line in predicted] == list(range(60))
    wanted = guesses if kind == "tagging" else [each[0] for each in guesses]
    for lines in (predicted, lines_of("task/predictions.jsonl")):
        found = [line["prediction"] for line in lines]
        assert found == (pytest.approx(wanted, abs=1e-4) if kind == "regression" else wanted)
    if kind == "regression":  # in the labels' own units
        assert results["saved"]["mean_squared_error"] < results["majority"]["mean_squared_error"]
    exec(
        Path("task/README.md").read_text().split("```")[1].removeprefix("python").replace('"."', '"task"'), {}
    )


@pytest.fixture
def classifier(command, tokenizer):
    save_stock("bert", tokenizer)
    rows = [f"w{n % 2} w{n % 89} secret,{('<b>Spam|[x](y)', 'Ham')[n % 2]}" for n in range(100)]
    Path("train.csv").write_text("\n".join(["note,label", *rows, "w1 w3,ham"]))
    keys = {"train_files": "train.csv", "text_column": "note", "max_seq_length": 8}
    assert command("finetune", "origin", **keys, **QUICK, license="MIT", language="pt-BR").code == 0
    return keys


def test_the_card_and_the_upload_hold_facts_and_no_text(classifier):
    assert list(json.loads(Path("task/config.json").read_text())["label2id"]) == ["<b>Spam|[x](y)", "Ham"]
    card = Path("task/README.md").read_text()
    metadata = yaml.safe_load(card.split("---\n")[1])
    assert (metadata["license"], metadata["language"]) == ("mit", ["pt"])
    parameters = pipeline("text-classification", "task").model.num_parameters()
    assert f"| Parameters | {parameters:,} |" in card and "2 layers, 32 wide" in card
    assert "<b>" not in card and "[x]" not in card and "TF-IDF" in card
    files = files_to_upload(Path("task"), "me/task")
    contents = b"".join(x if isinstance(x, bytes) else x.read_bytes() for x in files.values())
    assert "model.safetensors" in files and b"secret" not in contents and bytes(Path.cwd()) not in contents


def test_predict_keeps_every_record_in_its_place(command, classifier):
    Path("new.csv").write_text("id;title;note\na;A long title stands here;w0\nb;;\nc;And one here too;w1\n")
    Path("new.txt").write_bytes(("w1\r\n\r\nw0" + " w5" * 20).encode("utf-16"))
    outcome = command("predict", "task", "--files", "new.csv", "new.txt")
    found = [(line.get("id"), line.get("text", "")[:2], line["prediction"] is None) for line in outcome.lines]
    assert found == [
        ("a", "w0", False),
        ("b", "", True),
        ("c", "w1", False),
        (None, "w1", False),
        (None, "w0", False),
    ]
    assert "first 8 tokens were read of 1 text" in outcome.err
    command("predict", "origin", files="new.txt").refuses("no task head", "finetune")
    command("predict", "task").refuses("--files")
    command("predict", "task", files="new.txt", encoding="klingon").refuses("klingon")


def test_a_folder_in_use_is_refused_before_any_work(command, classifier):
    before = snapshot("task")
    command("finetune", "unread", **classifier, **QUICK).refuses("task is not empty")
    command("finetune", "unread", **classifier, output_dir="train.csv/task").refuses("Cannot write")
    command("finetune", "unread", **classifier, output_dir="new", mode="probe").refuses("probe")
    assert snapshot("task") == before


def test_two_processes_fit_one_model(tokenizer):
    save_stock("modernbert", tokenizer)
    flags = [f"--{key}={value}" for key, value in (write_task("tagging") | QUICK).items()]
    (first, _), (second, _) = launched(2, "finetune", "origin", "--json", *flags)
    assert json.loads(first)["saved"]["entity_f1"] > 0.9 and not second
    assert len(lines_of("task/predictions.jsonl")) == 60
