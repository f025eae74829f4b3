"""`--dry_run`: a few real steps in a folder that is thrown away."""

import math
import statistics
import sys
import tempfile
from typing import Any

import psutil
import torch

from mlm_recipe.config.recipe import BUDGET_KEYS, Recipe
from mlm_recipe.pretrain import Run
from mlm_recipe.training.starting import announce

STEPS, WARM_UP_STEPS, MOST_PASSES = 7, 2, 2


def estimate(recipe: Recipe) -> dict[str, Any] | None:
    """None in all but the main process."""
    with tempfile.TemporaryDirectory() as folder, Run(recipe.replace(output_dir=folder)) as run:
        corpus = run.prepare()
        facts = announce(run.set_up(corpus))
        planned, args = run.recipe, run.args
        # The longest rows at the full size of a pass, but only a few passes in a step.
        rows = (
            args.per_device_train_batch_size
            * args.world_size
            * min(MOST_PASSES, args.gradient_accumulation_steps)
        )
        changes: dict[str, Any] = dict.fromkeys(
            (*BUDGET_KEYS, "initial_batch_size", "gradient_accumulation_steps")
        )
        changes |= {
            "max_steps": STEPS,
            "global_batch_size": rows,
            "seq_length_phases": {},
            "max_eval_samples": 1,
        }
        changes |= {
            "logging_steps": 1,
            "logging_strategy": "steps",
            "eval_strategy": "no",
            "save_strategy": "no",
        }
        run.recipe = planned.replace(
            **changes | {"per_device_train_batch_size": args.per_device_train_batch_size}
        )
        args.eval_on_start = False
        history = run.fit(corpus, is_quiet=True).state.log_history
    speed = statistics.median(
        [entry["tokens_per_second"] for entry in history if "loss" in entry][WARM_UP_STEPS:]
    )
    tokens = speed * planned.max_seconds if planned.max_seconds else facts["tokens"]
    estimates = {
        "tokens": math.ceil(tokens),
        "epochs": facts["epochs"] and facts["epochs"] * tokens / facts["tokens"],
        "tokens_per_second": speed,
        "seconds": tokens / speed,
        "peak_memory_megabytes": _peak_bytes(args.device) / 1e6,
        "device": args.device.type,
    }
    return facts | estimates if run.team.is_main else None


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
