"""Saves a model with a tokenizer whose limits and outputs fit it."""

import copy
from pathlib import Path
from typing import Any

from mlm_recipe.models.backbones import longest_sequence
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.run_folder import GENERATOR_FOLDER


def export(model: PretrainingModel, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for network, place in zip(model.networks, (folder, folder / GENERATOR_FOLDER), strict=False):
        _save_fitted(tokenizer, network, place)


def _save_fitted(tokenizer: Any, model: PretrainingModel, folder: Path) -> None:
    fitted = copy.deepcopy(tokenizer)
    fitted.model_max_length = longest_sequence(model.config, tokenizer)
    segments = ["token_type_ids"] if model.has_segment_embeddings else []
    fitted.model_input_names = fitted.init_kwargs["model_input_names"] = [
        "input_ids",
        *segments,
        "attention_mask",
    ]
    fitted.save_pretrained(folder)
