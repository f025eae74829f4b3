"""The `Trainer` subclass: losses that are right per target, honest metrics, and stock checkpoints."""

import copy
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from mlm_recipe.collation.collator import FixedExamples, PretrainingCollator
from mlm_recipe.collation.masking import Batch
from mlm_recipe.corpus.tokenization.tokenizer import ordinary_table
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.exporting import export
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training.held_out import HeldOutPass
from mlm_recipe.training.metrics import Tally, count_scored, count_tokens, to_metrics


class PretrainingTrainer(Trainer):
    """Trains a model from `build_model` on examples that hold `input_ids`.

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
        **kwargs: Any,
    ) -> None:
        tokenizer: Any = (
            getattr(data_collator, "tokenizer", None) if processing_class is None else processing_class
        )
        args = args or TrainingArguments()
        _check_arguments(model, args, tokenizer, kwargs)
        args.logging_nan_inf_filter = False
        if args.n_gpu > 1:
            log.warning(f"Using one of {args.n_gpu} GPUs. To use all, start with 'accelerate launch'.")
            args._n_gpu = 1
        ours = data_collator
        if not isinstance(ours, PretrainingCollator):
            ours = PretrainingCollator(tokenizer, objective=model.objective, seed=args.seed)
        if ours.objective != model.objective:
            raise RecipeError(
                f"The model's objective is {model.objective} and the collator's is {ours.objective}. "
                "Give both the same one."
            )
        collator = data_collator or ours
        if args.torch_compile:  # here, since the Trainer would compile the head too, anew for each batch
            model.compile_backbone(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
            args = copy.copy(args)
            args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        self._pretraining_model, self._own_collator = model, ours
        super().__init__(model, args, collator, train_dataset, eval_dataset, tokenizer, **kwargs)
        # Together with a count of items, this tells older Trainers not to divide the loss again.
        self.model_accepts_loss_kwargs = True
        self._is_ordinary, self._pad_id = torch.from_numpy(ordinary_table(tokenizer)), tokenizer.pad_token_id
        self._tally, self._tally_start, self._tokens_trained = Tally(), time.monotonic(), 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._tally, self._tally_start = Tally(), time.monotonic()
        return super().train(*args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | None:
        """What each task's summed loss is divided by: its count over the whole step, per process."""
        if not batch_samples:
            return None
        model, scored = self._pretraining_model, []
        for batch in batch_samples:
            batch["targets"] = model.find_targets(batch["labels"])
            self._tally.add(tokens := count_tokens(batch, self._is_ordinary, self._pad_id))
            scored.append([count_scored(batch, task, tokens["real_tokens"]) for task in model.loss_weights])
        counts = self._to_device(torch.tensor(scored).sum(0))
        processes = self.accelerator.num_processes
        if processes > 1:
            counts = self.accelerator.reduce(counts, "sum")
        return counts.clamp(min=1) / processes  # gradients are averaged over processes

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return {name: self._to_device(value) for name, value in inputs.items()}

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.args.device, non_blocking=self.args.device.type == "cuda")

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
            self._tally.add(output["sums"])
        return (output["loss"], output) if return_outputs else output["loss"]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # a training log, not an evaluation or the closing summary
            totals, now = self._tally.totals(self.accelerator), time.monotonic()
            self._tokens_trained += int(totals["real_tokens"])
            logs.update(self._training_metrics(totals, now - self._tally_start))
            self._tally, self._tally_start = Tally(), now
        super().log(logs, start_time)

    def _training_metrics(self, totals: dict[str, float], seconds: float) -> dict[str, float]:
        metrics = to_metrics(totals, self._pretraining_model.loss_weights)
        return metrics | {"tokens_per_second": totals["real_tokens"] / seconds}

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Held-out losses and accuracies. Each row counts once, whatever the batch size or process count."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if isinstance(data, dict):
            parts = [
                self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in data.items()
            ]
            return {key: value for part in parts for key, value in part.items()}
        if not hasattr(data, "__len__") or not len(data):
            raise RecipeError("Evaluation needs an eval_dataset that has a length and is not empty.")
        started = time.monotonic()
        metrics = self._held_out_metrics(data) | {"runtime": time.monotonic() - started}
        self._tally_start += metrics["runtime"]  # not time spent training
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _held_out_metrics(self, data: Any) -> dict[str, float]:
        totals = self._held_out_pass().totals(FixedExamples(data, self._own_collator))
        return to_metrics(totals, self._pretraining_model.loss_weights)

    def _held_out_pass(self) -> HeldOutPass:
        args, accelerator = self.args, self.accelerator
        size, model = args.per_device_eval_batch_size, self._pretraining_model
        return HeldOutPass(
            model, self._is_ordinary, self._pad_id, size, args.device, accelerator.autocast, accelerator
        )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            export(self._pretraining_model, self.processing_class, Path(output_dir or self.args.output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._pretraining_model.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._pretraining_model.load_weights(self.state.best_model_checkpoint)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._check_engine()

    def _check_engine(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise RecipeError("PretrainingTrainer does not shard. For FSDP, launch 'mlm-recipe train'.")


def _check_arguments(model: Any, args: TrainingArguments, tokenizer: Any, others: dict[str, Any]) -> None:
    if not isinstance(model, PretrainingModel):
        raise RecipeError("PretrainingTrainer needs a model from mlm_recipe.build_model.")
    if tokenizer is None:
        raise RecipeError(
            "PretrainingTrainer needs a PretrainingCollator, or a tokenizer as processing_class."
        )
    unused = [
        name
        for name in ("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")
        if others.get(name)
    ]
    if args.label_smoothing_factor:
        unused.append("label_smoothing_factor")
    if unused:
        raise RecipeError(f"PretrainingTrainer computes its own losses and metrics. Remove {unused[0]}.")
