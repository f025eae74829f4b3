"""What version 1 of each format looks like on disk must open for ever. Never rewrite these fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForPreTraining

from tests.helpers import ROOT, logged, snapshot, weights
from tests.training.test_resume import interrupt

pytestmark = pytest.mark.trainer


@pytest.fixture(autouse=True)
def stored(private_folders):
    shutil.copytree(ROOT / "tests/fixtures/v1", ".", dirs_exist_ok=True)


def test_a_prepared_corpus_is_reused(command):
    outcome = command("prepare", "recipe.yaml", "--json")
    assert "Reusing" in outcome.err
    assert outcome.json["token_digest"] == json.loads(Path("run/run.json").read_text())["token_digest"]


def test_a_finished_run_is_recognised_and_loads(command):
    before = snapshot("run")
    assert "already finished" in command("train", "recipe.yaml").err and snapshot("run") == before
    assert "already finished" in command("train", "run/recipe.yaml", train_files="text.txt").err
    for folder in ("run", "run/checkpoint-3"):
        assert not AutoModelForPreTraining.from_pretrained(folder, output_loading_info=True)[1][
            "missing_keys"
        ]


def test_an_interrupted_run_resumes_to_the_same_end(command):
    expected = weights("run"), logged("run", "loss")
    interrupt("run", 3)
    assert "Resuming from run/checkpoint-3" in command("train", "recipe.yaml").err
    torch.testing.assert_close(
        weights("run"), expected[0], atol=1e-4, rtol=1e-3
    )  # hardware rounds differently
    assert logged("run", "loss") == pytest.approx(expected[1], rel=1e-4)


def metric_names(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    entries = map(json.loads, [*lines, Path(run, "all_results.json").read_text()])
    return {name for entry in entries for name in entry}


def test_a_new_run_logs_every_metric_that_the_stored_one_did(command):
    command("train", "recipe.yaml", output_dir="again")
    assert metric_names("run") - metric_names("again") == set()
