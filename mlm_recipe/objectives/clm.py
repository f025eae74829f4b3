"""Causal language modelling: name each next token. It is the reference for signal density."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.tokenization.vocabulary import maskable_table
from mlm_recipe.messages import RecipeError
from mlm_recipe.objectives.base import UNIGRAM_BASELINE, Arrays, Loss, MainObjective


class NextToken(MainObjective):
    losses = (Loss("clm", "next-token", baseline=UNIGRAM_BASELINE, description="Naming the next token"),)
    description, judged_at = "next-token prediction", "on next tokens"
    keys = ("bidirectional_clm",)
    offset = 1  # as in `transformers`, a label stands at its own token
    score_labels: Mapping[str, str] = {
        "eval_clm_loss": "Held-out next-token loss",
        "eval_clm_accuracy": "Held-out next-token accuracy",
    }

    def __init__(self, recipe: Recipe, tokenizer: Any = None) -> None:
        super().__init__(recipe, tokenizer)
        self.sees_its_targets = recipe.bidirectional_clm
        self.default_model_type = "bert" if recipe.bidirectional_clm else "gpt2"

    def check(self) -> None:
        if self.recipe.masking != "token":
            raise RecipeError(
                f"objective clm cannot go with masking {self.recipe.masking}: it masks nothing. Remove "
                "masking, or choose objective mlm or rtd."
            )

    def check_config(self, config: Any, max_seq_length: int) -> None:
        from mlm_recipe.models.backbones import is_causal

        name = f"model_type {config.model_type}"
        if not is_causal(config) and not self.sees_its_targets:
            raise RecipeError(
                f"objective clm cannot train {name}: a bidirectional model sees the next token, so it copies "
                "the answer and learns nothing. Use model_type gpt2, or set bidirectional_clm to watch that "
                "happen."
            )
        if is_causal(config) and self.sees_its_targets:
            raise RecipeError(
                f"bidirectional_clm needs an encoder, and this {name} is a decoder. Choose one such as bert."
            )

    def set_up_batches(self) -> None:
        self.is_real = maskable_table(self.tokenizer, None)

    def targets(self, sequences: Sequences, probability: float | None) -> Arrays:
        ids, is_target = sequences.input_ids, sequences.allowed(self.is_real) & (sequences.position_ids > 0)
        return {"input_ids": ids, "labels": np.where(is_target, ids, UNSCORED)}
