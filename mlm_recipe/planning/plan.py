"""What will run. A recipe is what was asked for, and neither changes once made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from mlm_recipe.collation.sampler import Stream
from mlm_recipe.collation.streamed import UNKNOWN_SIZE
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import log
from mlm_recipe.models.backbones import backbone_of, shape_of
from mlm_recipe.planning.batches import BatchSchedule, schedule_batches
from mlm_recipe.planning.planner import Hardware, Workload, choose_open_keys, outlook

CPU_MICRO_BATCH_TOKENS = 4096
# A generous estimate of the bytes that the backward pass keeps, per token and layer.
BYTES_PER_HIDDEN_UNIT, BYTES_PER_ATTENTION_SCORE = 80, 10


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

    @property
    def micro_batch_size(self) -> int:
        return math.ceil(self.batches.size / self.hardware.processes / self.micro_batches)

    def within(self, most_sequences: int) -> Self:
        """The same experiment, in smaller micro-batches."""
        needed = math.ceil(self.batches.size / self.hardware.processes / most_sequences)
        return replace(
            self,
            micro_batches=max(self.micro_batches, needed),
            eval_batch_size=min(self.eval_batch_size, most_sequences),
        )


def make_plan(
    asked: Recipe, workload: Workload, streams: Mapping[int, Stream], resumed_at: tuple[int, int] = (0, 0)
) -> Plan:
    recipe, hardware = choose_open_keys(asked, workload), workload.hardware
    batches, expected = schedule_batches(recipe, streams, resumed_at), outlook(recipe, workload)
    tokens, config = expected.tokens, expected.config
    if not recipe.max_seconds:
        read = batches.by_length(recipe, batches.steps)
        tokens = sum(read[length] * stream.tokens / len(stream) for length, stream in streams.items())
    share, stated = math.ceil(batches.size / hardware.processes), recipe.per_device_train_batch_size
    fitting = stated or _sequences_that_fit(config, recipe.max_seq_length, hardware)
    if stated and stated > share:
        log.warning(
            f"global_batch_size {batches.size} gives a device {share} sequences, fewer than "
            f"per_device_train_batch_size {stated}. Raise global_batch_size for larger batches."
        )
    is_endless = workload.stream.tokens > UNKNOWN_SIZE / 100
    return Plan(
        recipe,
        hardware,
        batches,
        micro_batches=recipe.gradient_accumulation_steps or math.ceil(share / fitting),
        eval_batch_size=recipe.per_device_eval_batch_size or min(fitting, max(32, share)),
        # Untied, BERT's head keeps a bias that it never uses; and a model that we do not know may have any.
        has_unused_weights=backbone_of(config.model_type).is_general or not config.tie_word_embeddings,
        tokens=round(tokens),
        epochs=None if is_endless else round(tokens) / workload.stream.tokens,
        flops_per_token=expected.flops_per_token,
    )


def _sequences_that_fit(config: Any, length: int, hardware: Hardware) -> int:
    layers, width, heads = shape_of(config)
    per_token = layers * (BYTES_PER_HIDDEN_UNIT * width + BYTES_PER_ATTENTION_SCORE * heads * length)
    if backbone_of(config.model_type).is_general:
        per_token += 8 * config.vocab_size  # the logits and their gradient
    tokens = int(hardware.activation_bytes / per_token)
    return max(1, (min(tokens, CPU_MICRO_BATCH_TOKENS) if hardware.device == "cpu" else tokens) // length)
