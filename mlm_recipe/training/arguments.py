"""Translates a recipe into `TrainingArguments`."""

import math
import os
from typing import Any

import torch
from transformers import MODEL_MAPPING, Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import RecipeError, log, suggestion, summary
from mlm_recipe.models.backbones import backbone_of
from mlm_recipe.optim.building import OWN_OPTIMIZERS
from mlm_recipe.training import devices

SAME_NAME = (
    "seed",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
)
# These replace the training step or need a list of target modules.
UNSUPPORTED_OPTIMIZERS = ("galore", "apollo", "lomo", "schedule_free")


def world_size() -> int:
    """Known before the processes meet."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def _check_optimizer(name: str) -> None:
    stock = [optimizer.value for optimizer in OptimizerNames]
    known = [*OWN_OPTIMIZERS, *(n for n in stock if not any(part in n for part in UNSUPPORTED_OPTIMIZERS))]
    if name not in known:
        raise RecipeError(
            f"optim cannot be '{name}'.{suggestion(name, known)} Try muon, lamb or adamw_torch_fused."
        )


def training_arguments(recipe: Recipe, device: str, precision: str) -> TrainingArguments:
    """All but the batch layout, the rate and the step count. Making them joins the processes."""
    _check_optimizer(recipe.optim)
    options = {"ddp_find_unused_parameters": False, "use_cpu": device == "cpu"} | recipe.trainer_options
    options["use_cpu"] |= device == "cpu"  # without it, CPU processes each train alone
    if device == "cuda" and precision != "fp32" and devices.has_fast_bf16(device):
        options.setdefault("tf32", True)
    checkpointing = ("activation_checkpointing", "gradient_checkpointing")
    if not hasattr(TrainingArguments, checkpointing[0]):  # two names for one switch; use this version's
        checkpointing = checkpointing[::-1]
    options = {key.replace(checkpointing[1], checkpointing[0]): value for key, value in options.items()}
    options["output_dir"] = os.path.expanduser(str(recipe.output_dir))  # noqa: PTH111
    try:
        args = TrainingArguments(
            **{key: getattr(recipe, key) for key in SAME_NAME},
            **({} if recipe.optim in OWN_OPTIMIZERS else {"optim": recipe.optim}),
            **options,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            # `Pacing` decides these, since the Trainer knows neither our epochs nor the clock.
            logging_strategy="no",
            eval_strategy="no",
            save_strategy="no",
            ignore_data_skip=True,
            report_to="none",
        )
        Trainer.get_optimizer_cls_and_kwargs(args)
    except (ValueError, ImportError) as error:
        raise RecipeError(f"The Trainer refuses these settings: {summary(error)}.") from None
    args.mixed_precision = "no" if precision == "fp32" else precision  # or the launcher's would win
    return args


def stated_batch_size(recipe: Recipe) -> int | None:
    """The global batch, if the recipe gives or implies it."""
    per_device, passes = recipe.per_device_train_batch_size, recipe.gradient_accumulation_steps
    implied = per_device and per_device * (passes or 1) * world_size()
    if recipe.global_batch_size and implied and passes and implied != recipe.global_batch_size:
        raise RecipeError(
            f"global_batch_size is {recipe.global_batch_size}, but per_device_train_batch_size × "
            f"gradient_accumulation_steps × processes is {per_device} × {passes} × {world_size()} = "
            f"{implied}. Leave one of the keys out."
        )
    return recipe.global_batch_size or implied


def lay_out_batches(args: TrainingArguments, recipe: Recipe, config: Any, most_rows: int | None) -> None:
    """Splits the global batch over processes and forward passes."""
    assert recipe.global_batch_size is not None
    share = math.ceil(recipe.global_batch_size / args.world_size)
    asked = recipe.per_device_train_batch_size
    fitting = asked or devices.rows_per_pass(config, recipe.max_seq_length, args.device.type)
    if asked and asked > share:
        log.warning(
            f"global_batch_size {recipe.global_batch_size} gives a device {share} rows, fewer than "
            f"per_device_train_batch_size {asked}. Raise global_batch_size for larger batches."
        )
    passes, most_rows = recipe.gradient_accumulation_steps or math.ceil(share / fitting), most_rows or 2**31
    args.gradient_accumulation_steps = max(passes, math.ceil(share / most_rows))
    args.per_device_train_batch_size = math.ceil(share / args.gradient_accumulation_steps)
    args.per_device_eval_batch_size = min(
        most_rows, recipe.per_device_eval_batch_size or min(fitting, max(32, share))
    )
    # Untied, BERT's head keeps a bias that it never uses; and a model that we do not know may have any such.
    if backbone_of(config.model_type).is_general or not config.tie_word_embeddings:
        args.ddp_find_unused_parameters = True


def check_computation(args: TrainingArguments, recipe: Recipe, config: Any) -> None:
    """Refuses ways of computing that this model or device does not have."""
    if args.gradient_checkpointing and not MODEL_MAPPING[type(config)].supports_gradient_checkpointing:
        raise RecipeError(
            f"{config.model_type} cannot checkpoint activations. Lower per_device_train_batch_size instead."
        )
    if args.torch_compile and args.torch_compile_backend not in torch.compiler.list_backends(exclude_tags=()):
        raise RecipeError(
            f"torch_compile_backend '{args.torch_compile_backend}' is unknown. Leave it out to use inductor."
        )
    has_dropout = any(
        getattr(config, key, 0) for key in ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")
    )
    if recipe.attn_implementation == "flex_attention" and (args.device.type != "cuda" or has_dropout):
        raise RecipeError(
            "flex_attention trains only on an NVIDIA GPU and without attention dropout. "
            "Leave attn_implementation out."
        )
