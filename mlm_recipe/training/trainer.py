"""The `Trainer` subclass: losses that are right per target, honest metrics, and stock checkpoints."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import PredictionOutput

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.held_out import FixedExamples
from mlm_recipe.collation.masking import Batch
from mlm_recipe.config.objectives import objective_classes
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.models.saving import export
from mlm_recipe.training import fsdp
from mlm_recipe.training.batches import PlannedBatches
from mlm_recipe.training.callbacks.steps import TritonOnGpusOnly
from mlm_recipe.training.compatibility import (
    check_agreement,
    check_arguments,
    check_hooks,
    default_collator,
    use_one_gpu,
)
from mlm_recipe.training.fast_paths import take_fast_paths, usual_paths
from mlm_recipe.training.held_out import HeldOutScorer
from mlm_recipe.training.metrics import LogInterval, TokenCounter, to_metrics
from mlm_recipe.training.process_settings import step_settings
from mlm_recipe.training.run_evaluation import HeldOutTexts

LAYOUT_KEYS = ("document_ids", "position_ids")
CHECKED_STEPS = 16  # a sampled softmax is checked in one of so many, and at least once for each log


class PretrainingTrainer(Trainer):
    """Trains a model from `build_model` on strings, or on examples that hold `text` or `input_ids`.

    It takes the arguments of `Trainer`, and needs a `PretrainingCollator` as `data_collator` or a
    tokenizer as `processing_class`. Held-out masks are the same at every evaluation.
    """

    loss_is_scaled_for_ga = True
    control: Any

    def __init__(
        self,
        model: PretrainingModel,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        checkpoint_writer: Callable[[], None] | None = None,  # in place of the stock one
        **kwargs: Any,
    ) -> None:
        check_hooks()
        own = getattr(data_collator, "tokenizer", None)
        tokenizer = own if processing_class is None else processing_class
        args = args or TrainingArguments()
        check_arguments(model, args, tokenizer, kwargs)
        ours = data_collator
        if not isinstance(ours, PretrainingCollator):
            ours = default_collator(model, tokenizer, args.seed, data_collator, train_dataset, eval_dataset)
        collator = data_collator or ours
        check_agreement(model, ours, train_dataset if collator is ours else None)
        ours.limit = model.backbone.most_positions(model.config)
        use_one_gpu(args)
        args.logging_nan_inf_filter = False
        args.remove_unused_columns &= collator is not ours  # it reads columns that the model does not
        # The model takes these without naming them, so the Trainer would drop their columns.
        args.label_names = [*(key for kind in objective_classes() for key in kind.label_keys), *LAYOUT_KEYS]
        if args.torch_compile:  # here, since the Trainer would compile the head too, anew for each batch
            model.compile_backbone(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
            args = copy.copy(args)
            args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        self._pretraining_model, self._own_collator = model, ours
        self._is_planned = isinstance(train_dataset, PlannedBatches)
        # The stock one refuses optimizers under FSDP, though accelerate points them at the shards.
        planned_optimizers = kwargs.pop("optimizers") if self._is_planned else None
        super().__init__(model, args, collator, train_dataset, eval_dataset, tokenizer, **kwargs)
        if planned_optimizers:
            self.optimizer, self.lr_scheduler = planned_optimizers
        # Together with a count of items, this tells older Trainers not to divide the loss again.
        self.model_accepts_loss_kwargs = True
        self._count_tokens = TokenCounter(tokenizer)
        self.interval = LogInterval()
        self.add_callback(TritonOnGpusOnly)
        self.checkpoint_writer = checkpoint_writer

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self._is_planned and fsdp.is_requested():
            fsdp.set_up(self.accelerator, self._pretraining_model)
            self.is_fsdp_enabled = True
        elif self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise RecipeError(
                "Stock checkpoints cannot hold a sharded model. For FSDP, call mlm_recipe.train."
            )

    # Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_planned:  # a run has done this already
            model, precision = self._pretraining_model, self.accelerator.mixed_precision.replace("no", "fp32")
            wanted = usual_paths(self.args.device, precision) | (model.paths_in_use & {"compile"})
            take_fast_paths(model, wanted, precision, model.backbone.most_positions(model.config))
        self.interval.restart()
        with step_settings(forgiving=True):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if self._is_planned:
            return self.train_dataset.loader(self.data_collator, self.args)
        return super().get_train_dataloader()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """A step's micro-batches, and what each summed loss is divided by: its count in them all."""

        def moved(tensor: Tensor) -> Tensor:
            if device.type == "cuda" and tensor.is_cpu and self.args.dataloader_pin_memory:
                tensor = tensor.pin_memory()  # or the copy would wait for the device's queue
            return tensor.to(device, non_blocking=device.type != "mps")

        model, batches, scored = self._pretraining_model, [], []
        for batch in itertools.islice(epoch_iterator, num_batches):
            batch = model.with_positions(batch)
            self.interval.sums.add(tokens := self._count_tokens(batch))
            counts = [each.counts(batch, int(tokens["real_tokens"])) for each in model.objectives]
            scored.append([count for each in counts for count in each.values()])
            batches.append({name: moved(value) for name, value in batch.items()})
        if not batches:
            return [], None
        totals, processes = moved(torch.tensor(scored).sum(0)), self.accelerator.num_processes
        if processes > 1:
            totals = self.accelerator.reduce(totals, "sum")
        return batches, totals.clamp(min=1) / processes  # gradients are averaged over processes

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        own, state, optimizer = self._pretraining_model, self.state, self.optimizer.optimizer
        follows_log = bool(state.log_history) and state.log_history[-1]["step"] == state.global_step
        own.networks[-1].checks_softmax = follows_log or state.global_step % CHECKED_STEPS == 0
        if getattr(optimizer, "table", None) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        embeddings, scaler = own.stock.get_input_embeddings(), self.accelerator.scaler
        embeddings.sparse = self.args.device.type == "cpu" and self.args.world_size == 1
        try:
            loss = super().training_step(model, inputs, num_items_in_batch)
        finally:
            embeddings.sparse = False
        if self.accelerator.sync_gradients:
            optimizer.take_table_grad(scaler and scaler.scale(torch.ones((), device=self.args.device)))
        return loss

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        with self.accelerator.autocast():  # which a sharded model does not bring itself
            output = model(**inputs, divisors=num_items_in_batch)
        if num_items_in_batch is not None:
            self.interval.sums.add(output["sums"])
        return (output["loss"], output) if return_outputs else output["loss"]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # a training log, not an evaluation or the closing summary
            totals = self.interval.close(self.accelerator)
            logs.update(to_metrics(totals, self._pretraining_model.objectives))
            logs["tokens_per_second"] = totals["real_tokens"] / totals["seconds"]
        super().log(logs, start_time)

    # Scoring

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Held-out losses and accuracies. Each sequence counts once, at any batch size or process count."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if isinstance(data, dict):
            parts = [
                self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in data.items()
            ]
            return {key: value for part in parts for key, value in part.items()}
        metrics = self._held_out_metrics(data, metric_key_prefix)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> Any:
        """Under the held-out masks: the metrics, and the likeliest and the true token at each target.

        `predictions` and `label_ids` have a line for each sequence, and -100 where there is no target.
        """
        metrics = self._held_out_metrics(test_dataset, metric_key_prefix)
        guesses, labels = self._scorer().guesses(FixedExamples(test_dataset, self._own_collator))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(guesses, labels, metrics)

    def _held_out_metrics(self, data: Any, prefix: str) -> dict[str, float]:
        if not hasattr(data, "__len__") or not len(data):
            raise RecipeError(
                "Scoring needs a data set that has a length and is not empty. Give eval_dataset."
            )
        started, scorer = time.monotonic(), self._scorer()
        if isinstance(data, HeldOutTexts):
            metrics = data.metrics(scorer, self._own_collator)
        else:
            totals = scorer.totals(FixedExamples(data, self._own_collator))
            metrics = to_metrics(totals, scorer.model.objectives)
        metrics["runtime"] = time.monotonic() - started
        self.interval.leave_out(metrics["runtime"])
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

    def _scorer(self) -> HeldOutScorer:
        size, accelerator = self.args.per_device_eval_batch_size, self.accelerator
        return HeldOutScorer(
            self._pretraining_model, size, self.args.device, accelerator.autocast, accelerator
        )

    # Saving and loading

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            export(self._pretraining_model, self.processing_class, Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(revision=self.args.hub_revision)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.checkpoint_writer is None:
            super()._save_checkpoint(model, trial)
        else:
            self.checkpoint_writer()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._pretraining_model.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._pretraining_model.load_weights(self.state.best_model_checkpoint)
