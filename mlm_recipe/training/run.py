"""Makes the Trainer follow a plan, by giving it an optimizer, a schedule and callbacks."""

import math
from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import init_device_mesh
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK, PrinterCallback

from mlm_recipe.collation.run_data import RunData
from mlm_recipe.messages import RecipeError, Stopped
from mlm_recipe.optim.muon import MuonWithAdamW
from mlm_recipe.optim.optimizers import recipe_optimizer
from mlm_recipe.optim.schedules import learning_rate_factor
from mlm_recipe.planning.plan import Plan
from mlm_recipe.run_outputs import METRICS_FILE
from mlm_recipe.training.callbacks.best import SaveTheBest
from mlm_recipe.training.callbacks.checkpointing import Checkpointing
from mlm_recipe.training.callbacks.health import Health
from mlm_recipe.training.callbacks.logs import MetricsFile, RunMetrics
from mlm_recipe.training.callbacks.pacing import Pacing
from mlm_recipe.training.callbacks.progress import ProgressDisplay
from mlm_recipe.training.callbacks.skipping import SkipNonFinite
from mlm_recipe.training.callbacks.steps import DropoutSeeds, LearningRates
from mlm_recipe.training.checkpoints import Checkpoint, verified_progress
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.scores import is_closing_summary
from mlm_recipe.training.trainer import PretrainingTrainer


class Run:
    def __init__(
        self,
        trainer: PretrainingTrainer,
        plan: Plan,
        data: RunData,
        group: ProcessGroup,
        resumed: Checkpoint | None,
    ) -> None:
        recipe, budget, held_out = plan.recipe, trainer.train_dataset.budget, trainer.eval_dataset
        self.trainer, self.plan, self.budget, self.corpus = trainer, plan, budget, data.corpus
        self.skipping = SkipNonFinite(trainer.interval, group)
        self.checkpointing = Checkpointing(trainer, data, budget, self.skipping, resumed)
        self.pacing, self.display = Pacing(budget, group, bool(held_out)), ProgressDisplay(budget)
        self.metrics_file = MetricsFile(recipe.folder / METRICS_FILE)
        self.health = Health(
            recipe, budget, held_out.unigram_loss, trainer.model.config.vocab_size, bool(held_out)
        )
        trainer.optimizer = recipe_optimizer(trainer.model, recipe, plan.hardware.precision)
        if isinstance(trainer.optimizer, MuonWithAdamW) and group.size > 1 and not trainer.is_fsdp_enabled:
            trainer.optimizer.replicas = init_device_mesh(plan.hardware.device, (group.size,))
        trainer.lr_scheduler = LearningRates(
            learning_rate_factor(recipe, plan.batches.steps, budget.progress)
        )
        trainer.checkpoint_writer = self.checkpointing.save
        trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        in_order = [
            trainer.lr_scheduler,  # which notes the peaks before a checkpoint replaces them
            self.checkpointing,
            DropoutSeeds(),
            self.skipping,
            self.pacing,
            RunMetrics(trainer, plan, self.skipping),  # before all that read a log
            self.metrics_file,
            self.display,
            self.health,
        ]
        if recipe.load_best_model_at_end:
            in_order.append(SaveTheBest(self.checkpointing.best, group))
        self.add_callbacks(in_order)
        self.best_step: int | None = None

    def add_callbacks(self, callbacks: Sequence[Any]) -> None:
        """Instances or classes, as a Trainer takes them."""
        trainer = self.trainer
        for callback in (each() if isinstance(each, type) else each for each in callbacks):
            trainer.add_callback(callback)
            callback.on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def train(self) -> None:
        """To the end of the budget, unless it raises `Stopped`."""
        trainer = self.trainer
        if self.checkpointing.resumed and self.budget.progress(trainer.train_dataset.first_step) >= 1:
            self.checkpointing.restore_state(trainer.state)  # only the export is left
            self.metrics_file.on_train_begin(trainer.args, trainer.state, trainer.control)
            return
        try:
            with self.pacing.stop_request:
                trainer.train()
        finally:
            trainer.train_dataset.close()
            self.display.close()
        if self.pacing.stop_signal and self.pacing.progress < 1:
            checkpoint = self.plan.recipe.folder / f"checkpoint-{trainer.state.global_step}"
            raise Stopped(self.pacing.stop_signal, checkpoint)
        self.checkpointing.gather_weights()

    def load_best(self) -> None:
        """Into the model that is exported, if the recipe asks for that."""
        state, folder = self.trainer.state, self.plan.recipe.folder
        self.best_step = self.checkpointing.best.step(state)
        if self.best_step not in (None, state.global_step):
            if verified_progress(checkpoint := folder / f"checkpoint-{self.best_step}") is None:
                raise RecipeError(f"The best checkpoint, {checkpoint}, is damaged. Restore it, or delete it.")
            self.checkpointing.whole_model.load_weights(checkpoint)

    def results(self) -> dict[str, Any]:
        """The last log, the evaluation of the exported weights, and the run's totals."""
        trainer, plan, budget, tokens = (
            self.trainer,
            self.plan,
            self.budget,
            self.trainer.interval.tokens_before,
        )
        latest: dict[str, Any] = {}
        for entry in trainer.state.log_history:
            if not is_closing_summary(entry):
                latest |= entry
            if not entry["step"]:
                latest |= {f"initial_{key}": value for key, value in entry.items() if key.startswith("eval_")}
        for entry in (each for each in trainer.state.log_history if each["step"] == self.best_step):
            latest |= {key: value for key, value in entry.items() if key.startswith("eval_")}
            latest["best_step"] = self.best_step
        if "eval_loss" in latest:
            latest["word_frequency_loss"] = trainer.eval_dataset.unigram_loss
        latest = {key: value if math.isfinite(value) else None for key, value in latest.items()}
        return latest | {
            "train_loss": latest["loss"],
            "train_runtime": latest["seconds"],
            "train_tokens": tokens,
            "tokens_per_second": tokens / (budget.seconds - (budget.setup_seconds or 0)),
            "train_flops": tokens * plan.flops_per_token,
            "targets_per_gigaflop": 1e9 * plan.recipe.signal_density / plan.flops_per_token,
            "parameters": sum(weight.numel() for weight in self.checkpointing.whole_model.parameters()),
            "skipped_steps": len(self.skipping.steps),
            "world_size": trainer.args.world_size,
            "distributed_type": trainer.accelerator.distributed_type.value,
            "precision": plan.hardware.precision,
            "fast_paths": " ".join(sorted(trainer.model.paths_in_use)),
        }
