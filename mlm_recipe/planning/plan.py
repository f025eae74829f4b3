"""What will run. A recipe is what was asked for, and neither changes once made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from mlm_recipe.collation.sampler import StreamSize
from mlm_recipe.collation.streamed import UNKNOWN_SIZE
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import log
from mlm_recipe.models.backbones import backbone_of
from mlm_recipe.planning.batches import BatchSchedule, schedule_batches
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.planning.planner import Workload, choose_open_keys, forecast_for

# Larger ones are no faster. Whether one fits in memory is found by trial, once the model stands.
MOST_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 2**16, "other": 2**14}
REPAYS_COMPILING = 300  # seconds of training


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with every open key chosen
    hardware: Hardware
    batches: BatchSchedule
    micro_batches: int  # of one process in a step
    eval_batch_size: int
    has_unused_weights: bool
    tokens: int  # a guess under a time budget
    epochs: float | None  # not known for a stream
    flops_per_token: float  # expected over the run
    seconds: float  # an estimate
    compiles: bool

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.batches.size / self.hardware.processes / self.micro_batches)

    def within(self, most_sequences: int) -> Self:
        """The same experiment, in smaller micro-batches."""
        needed = math.ceil(self.batches.size / self.hardware.processes / most_sequences)
        scored = min(self.eval_batch_size, most_sequences)
        return replace(self, micro_batches=max(self.micro_batches, needed), eval_batch_size=scored)


def make_plan(
    asked: Recipe, workload: Workload, streams: Mapping[int, StreamSize], resumed_at: tuple[int, int] = (0, 0)
) -> Plan:
    recipe, hardware = choose_open_keys(asked, workload), workload.hardware
    batches, expected = schedule_batches(recipe, streams, resumed_at), forecast_for(recipe, workload)
    config, is_general = expected.config, backbone_of(expected.config.model_type).is_general
    if recipe.max_seconds:
        most = recipe.most_epochs * workload.stream.tokens
        tokens = min(expected.tokens_per_second * recipe.max_seconds, most)
    else:
        read = batches.by_length(recipe, batches.steps)
        tokens = sum(read[length] * stream.tokens / len(stream) for length, stream in streams.items())
    share, stated = math.ceil(batches.size / hardware.processes), recipe.per_device_train_batch_size
    most_tokens = MOST_MICRO_BATCH_TOKENS.get(hardware.device, MOST_MICRO_BATCH_TOKENS["other"])
    fitting = stated or max(1, most_tokens // recipe.max_seq_length)
    if stated and stated > share:
        log.warning(
            f"global_batch_size {batches.size} gives a device {share} sequences, fewer than "
            f"per_device_train_batch_size {stated}. Raise global_batch_size for larger batches."
        )
    is_endless = workload.stream.tokens > UNKNOWN_SIZE / 100
    seconds, options = tokens / expected.tokens_per_second, recipe.trainer_options
    pays = hardware.can_compile and not is_general and seconds >= REPAYS_COMPILING
    plan = Plan(
        recipe,
        hardware,
        batches,
        micro_batches=recipe.gradient_accumulation_steps or math.ceil(share / fitting),
        eval_batch_size=recipe.per_device_eval_batch_size or min(fitting, max(32, share)),
        # Untied, BERT's head keeps a bias that it never uses; and a model that we do not know may have any.
        has_unused_weights=is_general or not config.tie_word_embeddings,
        tokens=max(1, round(tokens)),
        epochs=None if is_endless else round(tokens) / workload.stream.tokens,
        flops_per_token=expected.flops_per_token,
        seconds=seconds,
        compiles=bool(options.keys() & {"torch_compile_backend", "torch_compile_mode"})
        or options.get("torch_compile", pays),
    )
    return plan.within(recipe.max_micro_batch_size) if recipe.max_micro_batch_size else plan
