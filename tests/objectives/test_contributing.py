"""The example of docs/contributing.md, added to a copy of the package as the page says."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, logged, weights
from tests.training.test_resume import interrupt

PAGE = (ROOT / "docs/contributing.md").read_text("utf-8")


def block(language):
    [found] = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return found


@pytest.mark.slow
def test_one_file_and_one_line_add_an_objective(small_run):
    for folder in ("mlm_recipe", "recipes"):
        shutil.copytree(ROOT / folder, folder)
    module, table = re.findall(r"`(mlm_recipe/\S+\.py)`", PAGE)
    Path(module).write_text(block("python"))
    opening = "\nMAIN_OBJECTIVES = {\n"
    Path(table).write_text(Path(table).read_text("utf-8").replace(opening, opening + block("text")), "utf-8")
    Path("my_texts").mkdir()
    shutil.copy(small_run["train_files"], "my_texts")
    flags = {key: small_run[key] for key in small_run.keys() - {"train_files", "output_dir"}}
    words = [sys.executable, "-m", "mlm_recipe", *shlex.split(block("sh"))[1:], "--json"]
    for key, value in (flags | {"max_steps": 40, "save_steps": 20, "per_device_train_batch_size": 3}).items():
        words += [f"--{key}", json.dumps(value) if isinstance(value, dict) else str(value)]

    def train():
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": "."})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    results, said = train()
    assert results["eval_loss"] == pytest.approx(results["eval_mlm_loss"] + results["eval_long_loss"])
    assert logged("runs/long", "long_loss")[40] < logged("runs/long", "long_loss")[1]
    assert results["eval_long_accuracy"] > 0.6 and "long-token loss" in said
    report, card = (Path("runs/long", name).read_text("utf-8") for name in ("report.html", "README.md"))
    assert "Long-token loss, in nats" in report and "Held-out long-token accuracy" in report
    assert "guessing lengths" in card and "long_accuracy" in card
    expected = weights("runs/long")
    interrupt("runs/long", 20)
    assert "Resuming" in train()[1] and "long_head/weight" in expected
    torch.testing.assert_close(weights("runs/long"), expected, atol=0, rtol=0)
