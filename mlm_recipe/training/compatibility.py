"""Refuses a `transformers`, model, collator or arguments that would leave something silently ignored.

If `transformers` renamed a method that we override, ours would never be called and nothing would fail.
"""

import inspect
from typing import Any

import transformers
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.packing import PAIR_LABEL_NAMES
from mlm_recipe.config.objectives import auxiliary_classes
from mlm_recipe.corpus.tokenization.vocabulary import id_count
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.model import PretrainingModel

# Each with the leading arguments that we take.
OVERRIDDEN = {
    "create_accelerator_and_postprocess": (),
    "get_train_dataloader": (),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
    "training_step": ("model", "inputs", "num_items_in_batch"),
    "compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    "log": ("logs", "start_time"),
    "evaluate": ("eval_dataset", "ignore_keys", "metric_key_prefix"),
    "save_model": ("output_dir", "_internal_call"),
    # No public hook replaces how a checkpoint is written or its weights are read.
    "_save_checkpoint": ("model", "trial"),
    "_load_from_checkpoint": ("resume_from_checkpoint",),
    "_load_best_model": (),
}


def check_hooks() -> None:
    for name, arguments in OVERRIDDEN.items():
        method = getattr(Trainer, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : 1 + len(arguments)] != arguments:
            raise _unsupported(f"Trainer.{name}({', '.join(arguments)})")


def use_one_gpu(args: TrainingArguments) -> None:
    """Without a launcher, the Trainer would cut each batch up among all the GPUs."""
    if args.n_gpu > 1:
        log.warning(f"Using one of {args.n_gpu} GPUs. To use all, start with 'accelerate launch'.")
        args._n_gpu = 1
    if args.n_gpu > 1:
        raise _unsupported("way to use one GPU of several")


def _unsupported(missing: str) -> RecipeError:
    return RecipeError(
        f"transformers {transformers.__version__} has no {missing}, without which a run could go wrong "
        "unnoticed. Upgrade mlm-recipe, or install an earlier transformers 5."
    )


def check_arguments(model: Any, args: TrainingArguments, tokenizer: Any, others: dict[str, Any]) -> None:
    if not isinstance(model, PretrainingModel):
        raise RecipeError("PretrainingTrainer needs a model from mlm_recipe.build_model.")
    if tokenizer is None:
        raise RecipeError(
            "PretrainingTrainer needs a PretrainingCollator, or a tokenizer as processing_class."
        )
    names = ("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")
    unused = [name for name in names if others.get(name)]
    if args.label_smoothing_factor:
        unused.append("label_smoothing_factor")
    if unused:
        raise RecipeError(f"PretrainingTrainer computes its own losses and metrics. Remove {unused[0]}.")


def default_collator(
    model: PretrainingModel, tokenizer: Any, seed: int, given: Any, *datasets: Any
) -> PretrainingCollator:
    """With the model's tasks. It forms no pairs where the examples or the `given` collator may."""
    forms_pairs = given is None and not any(_holds(examples, PAIR_LABEL_NAMES) for examples in datasets)
    pair_task = model.recipe.pair_task if forms_pairs else "none"
    return PretrainingCollator(tokenizer, objective=model.recipe.objective, pair_task=pair_task, seed=seed)


def check_agreement(model: PretrainingModel, collator: PretrainingCollator, examples: Any) -> None:
    """`examples` are those that the collator will be given to train on."""
    tokenizer = collator.tokenizer
    values: dict[str, tuple[Any, Any]] = {"objective": (model.recipe.objective, collator.recipe.objective)}
    for kind in auxiliary_classes():
        is_made = kind.is_wanted(collator.recipe) and (examples is not None or kind.is_scored_held_out)
        # Examples may bring their own labels. If they cannot be looked at now, the model checks each batch.
        if is_made or _holds(examples, kind.label_keys) is False:
            values[kind.key] = kind.setting(model.recipe), kind.setting(collator.recipe)
    if model.objective.masks:
        values["mask token's id"] = model.objective.tokenizer.mask_token_id, tokenizer.mask_token_id
    for name, (ours, theirs) in values.items():
        if ours != theirs:
            raise RecipeError(
                f"The model's {name} is {ours} and the collator's is {theirs}. Give both the same one."
            )
    pads_alike = model.config.pad_token_id in (None, tokenizer.pad_token_id)
    if id_count(tokenizer) > model.config.vocab_size or not pads_alike:
        raise RecipeError(
            "The model was built for another tokenizer than the collator's. Give both the same one."
        )


def _holds(examples: Any, names: tuple[str, ...]) -> bool | None:
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__") or not len(examples):
        return None
    return hasattr(first := examples[0], "keys") and any(name in first for name in names)
