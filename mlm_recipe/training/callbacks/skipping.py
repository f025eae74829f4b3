"""Skips a step whose gradients are not finite, and stops the run when that is no longer rare."""

import math
from typing import Any

import torch
from transformers import TrainerCallback

from mlm_recipe.messages import log
from mlm_recipe.training import sharding
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.metrics import LogInterval

WINDOW, MOST_SKIPS = 100, 5
MOST_SCALED_SKIPS = 25  # fp16 finds its loss scale by overflowing a few times
ADVICE = (
    "The run has stopped, and its checkpoints are kept. Lower the learning rate or lengthen the warm-up in a "
    "new output_dir, where --model_name_or_path can start from a checkpoint. Under fp16, try bf16."
)


class SkipNonFinite(TrainerCallback):
    def __init__(self, interval: LogInterval, group: ProcessGroup) -> None:
        self.interval, self.group, self.steps = interval, group, list[int]()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._sums_before = dict(self.interval.sums.values)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        """The norm is the same in every process, so they all skip the same steps."""
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        if math.isfinite(sharding.whole(torch.nn.utils.get_total_norm(gradients))):
            return
        self.interval.sums.values, step = self._sums_before, state.global_step + 1
        self.steps.append(step)
        recent = sum(skipped > step - WINDOW for skipped in self.steps[-WINDOW:])
        if args.fp16:  # the loss scaler skips the step itself
            is_persistent = recent >= MOST_SCALED_SKIPS
        else:
            optimizer.zero_grad()
            log.warning(f"The loss or its gradient is not finite at step {step:,}, so that step is skipped.")
            is_persistent = recent >= MOST_SKIPS or (step >= args.max_steps and step - 1 in self.steps[-2:])
        if is_persistent:
            raise self.group.shared_error(
                f"The loss or its gradient was not finite in {recent} recent steps, up to step {step:,}. "
                + ADVICE
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        self.require_finite(logs.get("loss", 0), "training loss", state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        self.require_finite(metrics.get("eval_loss", 0), "held-out loss", state.global_step)

    def require_finite(self, value: float, name: str, step: int) -> None:
        if not math.isfinite(value):
            raise self.group.shared_error(f"The {name} is not finite at step {step:,}. {ADVICE}")
