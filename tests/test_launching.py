"""Real processes: `accelerate launch`, and the package as it is installed."""

import json
import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, logged, tiny_config, weights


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


def launch(config, flags):
    Path("recipe.yaml").write_text(json.dumps(flags, default=str))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", "--main_process_port", port]
    return json.loads(
        python(
            "-m",
            "accelerate.commands.launch",
            *launcher,
            "-m",
            "mlm_recipe",
            "train",
            "recipe.yaml",
            "--json",
        )
    )


@pytest.mark.parametrize(("config", "processes"), [("cpu", 1), ("single_gpu", 1), ("multi_gpu", 2)])
def test_a_launcher_does_not_change_the_run(command, small_run, config, processes):
    # 25 rows over 2 processes and 2 passes are uneven, and the last step is smaller still.
    flags = {key: value for key, value in small_run.items() if key != "max_steps"}
    flags |= {
        "model_type": "bert",
        "model_config": tiny_config("bert"),
        "pair_task": "nsp",
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    flags |= {"embedding_init": "stock"}  # the other rounds differently with the number of threads
    flags |= {"global_batch_size": 25, "max_tokens": 1620, "per_device_train_batch_size": 7, "save_steps": 2}
    results = launch(config, flags | {"output_dir": "launched"})
    alone = command("train", "--json", **flags).json
    assert (results["world_size"], results["train_tokens"]) == (processes, alone["train_tokens"])
    for key in (
        "mlm_loss",
        "pair_loss",
        "grad_norm",
        "signal_density",
        "padding_share",
        "eval_mlm_loss",
        "eval_pair_loss",
    ):
        assert logged("launched", key) == pytest.approx(logged("run", key), rel=1e-4), key
    torch.testing.assert_close(weights("launched"), weights("run"), atol=1e-5, rtol=1e-4)


def test_processes_share_the_candidates_of_a_sampled_softmax(command, small_run):
    flags = small_run | {"softmax_candidates": 5, "initial_batch_size": 1, "batch_growth_steps": 3}
    launch("multi_gpu", flags | {"output_dir": "launched"})
    command("train", **flags)
    assert logged("launched", "loss") == pytest.approx(logged("run", "loss"), rel=1e-3)


def test_processes_agree_on_a_time_budget_and_on_what_is_chosen(text_file):
    results = launch(
        "multi_gpu", {"train_files": text_file, "max_seconds": 4, "precision": "fp32", "use_cpu": True}
    )
    assert results["world_size"] == 2 and results["train_runtime"] >= 4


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
