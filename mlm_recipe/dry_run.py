"""`--dry_run`: a few real steps in a folder that is thrown away."""

import math
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from mlm_recipe.config.recipe import BUDGET_KEYS, Recipe
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.planning.batches import BatchSchedule
from mlm_recipe.planning.plan import Plan
from mlm_recipe.planning.regularisation import advise_on_text
from mlm_recipe.pretrain import Pretraining
from mlm_recipe.run_folder import RunFolder
from mlm_recipe.training.callbacks.progress import announce
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.process_settings import borrowed_torch
from mlm_recipe.training.run import Run

STEPS, WARM_UP_STEPS, MOST_MICRO_BATCHES = 7, 2, 2


@borrowed_torch()
def estimate(recipe: Recipe, group: ProcessGroup) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        request = group.each(lambda: CorpusRequest(recipe.replace(output_dir=scratch)))
        with RunFolder(request.recipe, request, lambda: True) as folder:
            pretraining = Pretraining(request, folder, group)
            plan = pretraining.plan()
            pretraining.checkpoint = None  # a branch's steps take as long as any others
            pretraining.data.held_out.clear()  # the estimate is of training alone
            run = pretraining.train(_shortened(plan), partial(_ready, plan))
    speeds = [entry["tokens_per_second"] for entry in run.trainer.state.log_history if "loss" in entry]
    speed, seconds = statistics.median(speeds[WARM_UP_STEPS:]), plan.recipe.max_seconds
    tokens = speed * seconds if seconds else plan.tokens
    if epochs := plan.epochs and plan.epochs * tokens / plan.tokens:
        share = min(1, plan.recipe.most_epochs / epochs) if seconds else 1
        tokens, epochs = tokens * share, epochs * share
    advise_on_text(plan.recipe, epochs)
    return {
        "parameters": sum(weight.numel() for weight in run.trainer.model.parameters()),
        "tokens": math.ceil(tokens),
        "epochs": epochs,
        "signal_density": plan.recipe.signal_density,
        "tokens_per_second": speed,
        "seconds": tokens / speed,
        "peak_memory_megabytes": _peak_bytes(run.trainer.args.device) / 1e6,
        "device": plan.hardware.device,
    }


def _ready(plan: Plan, run: Run) -> None:
    announce(plan.within(run.plan.micro_batch_size), run.trainer.model, None)
    run.trainer.remove_callback(run.health)  # so few steps teach nothing


def _shortened(plan: Plan) -> Plan:
    """The longest sequences in micro-batches of the full size, but only a few of those in a step."""
    micro_batches = min(MOST_MICRO_BATCHES, plan.micro_batches)
    size = plan.micro_batch_size * plan.hardware.processes * micro_batches
    changes: dict[str, Any] = dict.fromkeys(BUDGET_KEYS) | {"max_steps": STEPS, "seq_length_phases": {}}
    changes |= {"logging_steps": 1, "logging_strategy": "steps", "eval_strategy": "no", "save_strategy": "no"}
    batches = BatchSchedule(size, size, 0, steps=STEPS)
    return replace(plan, recipe=plan.recipe.replace(**changes), batches=batches, micro_batches=micro_batches)


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
