"""Counts the steps whose gradients were not finite, and says when they are no longer rare."""

from mlm_recipe.messages import log

WINDOW, MOST_SKIPS = 100, 5
MOST_SCALED_SKIPS = 25  # fp16 finds its loss scale by overflowing a few times
ADVICE = (
    "The run has stopped, and its checkpoints are kept. Lower the learning rate or lengthen the warm-up in a "
    "new output_dir, where --model_name_or_path can start from a checkpoint. Under fp16, try bf16."
)


class SkippedSteps:
    def __init__(self, steps: list[int], is_scaled: bool) -> None:
        self.steps, self.is_scaled = steps, is_scaled

    def add(self, step: int, is_last: bool) -> str | None:
        """What is wrong, if the run should not go on."""
        self.steps.append(step)
        recent = sum(skipped > step - WINDOW for skipped in self.steps[-WINDOW:])
        if self.is_scaled:
            is_persistent = recent >= MOST_SCALED_SKIPS
        else:
            log.warning(f"The loss or its gradient is not finite at step {step:,}, so that step is skipped.")
            is_persistent = recent >= MOST_SKIPS or (is_last and step - 1 in self.steps[-2:])
        problem = f"The loss or its gradient was not finite in {recent} recent steps, up to step {step:,}."
        return f"{problem} {ADVICE}" if is_persistent else None
