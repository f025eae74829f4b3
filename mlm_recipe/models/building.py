"""The public model builder."""

from collections.abc import Mapping
from typing import Any

from mlm_recipe.config.checks import checked_value
from mlm_recipe.corpus.tokenizer import check_tokenizer
from mlm_recipe.models.configuring import build_config, check_pair_reach
from mlm_recipe.models.pretraining import PretrainingModel


def build_model(
    model_type: str,
    tokenizer: Any,
    *,
    model_config: Mapping[str, Any] | None = None,
    pair_task: str = "none",
    max_seq_length: int | None = None,
) -> PretrainingModel:
    """A new model with stock initial weights, sized for the tokenizer.

    Args:
        model_type: "bert", "roberta", "albert", "electra" or "modernbert".
        tokenizer: Gives the vocabulary size and the special ids.
        model_config: Fields of the stock config. The rest keep their stock defaults.
        pair_task: "nsp" or "sop" adds a pair head.
        max_seq_length: The longest row, if the position table should be checked or sized for it.
    """
    check_tokenizer(tokenizer)
    pair_task = checked_value("pair_task", pair_task)
    config = build_config(model_type, model_config or {}, tokenizer, max_seq_length)
    if pair_task != "none":
        check_pair_reach(config, max_seq_length or config.max_position_embeddings)
    return PretrainingModel(config, has_pair_task=pair_task != "none")
