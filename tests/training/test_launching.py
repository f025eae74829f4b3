"""Real processes: `accelerate launch`, and the package as it is installed."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, logged, weights
from tests.processes import free_port, launcher

pytestmark = pytest.mark.slow


def python(*words, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | variables,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("config", "processes"), [("cpu", 1), ("single_gpu", 1), ("multi_gpu", 2)])
def test_a_launcher_does_not_change_the_run(command, small_run, config, processes):
    flags = small_run | {"optim": "sgd", "embedding_init": "stock"}
    Path("recipe.yaml").write_text(json.dumps(flags | {"output_dir": "launched"}, default=str))
    printed, _ = launcher(config, free_port(), "-m", "mlm_recipe", "train", "recipe.yaml", "--json").finish()
    assert json.loads(printed)["world_size"] == processes
    command("train", **flags)
    assert logged("launched", "loss") == pytest.approx(logged("run", "loss"), rel=1e-4)
    torch.testing.assert_close(weights("launched"), weights("run"), atol=1e-5, rtol=1e-4)


def test_the_wheel_trains_the_quick_start_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("site")
    site = {"PYTHONPATH": str(tmp_path / "site")}
    where = "from mlm_recipe.config.loading import bundled_recipes; print(bundled_recipes()['quickstart'])"
    assert python("-c", where, **site).startswith(site["PYTHONPATH"])
    shown = python(
        "-m", "mlm_recipe", "train", "quickstart", "--max_steps", 3, "--max_eval_samples", 8, **site
    )
    assert "Held-out masked loss" in shown and "guesses:" in shown
