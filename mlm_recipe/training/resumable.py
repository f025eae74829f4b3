"""The trainer's side of checkpoints: what it saves, and how it takes up a run again."""

import copy
import math
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState, TrainingArguments

from mlm_recipe.models.exporting import export
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training import sharding
from mlm_recipe.training.checkpoints import Checkpoint, Progress, new_checkpoint
from mlm_recipe.training.parts import RunParts
from mlm_recipe.training.skipping import ADVICE, SkippedSteps
from mlm_recipe.training.trainer import PretrainingTrainer

STATE_FILE, OPTIMIZER_FILE = "trainer_state.json", "optimizer.pt"


class ResumableTrainer(PretrainingTrainer):
    def __init__(
        self, model: PretrainingModel, args: TrainingArguments, parts: RunParts, **others: Any
    ) -> None:
        self.parts, self.recipe, self.budget, self.team = parts, parts.recipe, parts.budget, parts.team
        self.folder, self.skipped = Path(args.output_dir), SkippedSteps([], is_scaled=args.fp16)
        # What is exported. Under FSDP it is a whole copy, in the main process's ordinary memory.
        self.plain_model = copy.deepcopy(model) if sharding.is_requested() and self.team.is_main else model
        self._gathered_step: int | None = None
        super().__init__(model, args, processing_class=parts.tokenizer, **others)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """All but the optimizer, which does not exist yet."""
        self.parts.feed.restore(checkpoint.progress.streams)
        self._tokens_trained = checkpoint.progress.tokens
        self.skipped.steps = checkpoint.progress.skipped_steps
        self.state = TrainerState.load_from_json(checkpoint.folder / STATE_FILE)

    def _require_finite(self, value: float, name: str) -> None:
        if not math.isfinite(value):
            raise self.team.shared_error(
                f"The {name} is not finite at step {self.state.global_step:,}. {ADVICE}"
            )

    def _gather_weights(self) -> None:
        """Brings `plain_model` up to date."""
        if self._gathered_step == self.state.global_step:
            return
        self._gathered_step = self.state.global_step
        if self.is_fsdp_enabled:
            sharding.copy_weights(self._pretraining_model, self.plain_model if self.team.is_main else None)
        size = self.team.first(lambda: float(torch.nn.utils.get_total_norm(self.plain_model.parameters())))
        self._require_finite(size, "size of the weights")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, budget = self.state.global_step, self.budget
        self._gather_weights()
        optimizer_state = sharding.whole_optimizer_state(self.optimizer, is_kept=self.team.is_main)
        progress = Progress(
            step,
            budget.batches.first_row(step),
            budget.seconds,
            budget.setup_seconds or 0,
            self._tokens_trained,
            self._tally.totals(self.accelerator) | {"seconds": time.monotonic() - self._tally_start},
            self.skipped.steps,
            [change for change in budget.length_changes if change[0] < step],
            self.parts.feed.state(),
        )

        def write() -> None:
            with new_checkpoint(self.folder, progress, self.recipe.save_total_limit) as draft:
                export(self.plain_model, self.processing_class, draft)
                torch.save(optimizer_state, draft / OPTIMIZER_FILE)
                self._save_scaler(str(draft))
                self.state.save_to_json(draft / STATE_FILE)

        self.team.first(write)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        saved = torch.load(Path(checkpoint, OPTIMIZER_FILE), map_location="cpu", weights_only=True)
        sharding.load_optimizer_state(self.optimizer, saved)
        assert self.parts.checkpoint is not None
        unlogged = dict(self.parts.checkpoint.progress.unlogged)
        self._tally_start -= unlogged.pop("seconds")
        self._tally.add(unlogged if self.team.is_main else {})

    def _load_scaler(self, checkpoint: str) -> None:
        if self.accelerator.scaler is not None:  # the precision may have changed since
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights were loaded before they could be sharded."""

    def _load_rng_state(self, checkpoint: str) -> None:
        """Each step seeds itself."""
