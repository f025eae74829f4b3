"""Builds a stock config that fits the tokenizer and the rows, or says why it cannot."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from mlm_recipe.corpus.tokenizer import id_count
from mlm_recipe.messages import RecipeError, log, suggestion, summary
from mlm_recipe.models.backbones import backbone_of

USUAL_POSITIONS = 512
TOKEN_ID_FIELDS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")
SIZE_FIELDS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "embedding_size",
)


def named_config(name: str, overrides: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model type and the fields of a config on the Hub or on disk, with overrides."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise RecipeError(f"Cannot load the config '{name}': {summary(error)}. Check config_name.") from None
    backbone_of(config.model_type)
    known = AutoConfig.for_model(config.model_type).to_dict()
    # These describe the trained model and its tokenizer, not its shape.
    dropped = {"model_type", "architectures", "dtype", "id2label", "label2id", "_name_or_path", "vocab_size"}
    dropped |= {"transformers_version", *TOKEN_ID_FIELDS}
    if overrides.keys() & {"num_hidden_layers", "global_attn_every_n_layers"}:
        dropped.add("layer_types")
    if overrides.keys() & {"global_rope_theta", "local_rope_theta"}:
        dropped.add("rope_parameters")
    fields = {key: value for key, value in config.to_dict().items() if key in known and key not in dropped}
    return config.model_type, fields | dict(overrides)


def build_config(
    model_type: str, fields: Mapping[str, Any], tokenizer: Any, max_seq_length: int | None
) -> Any:
    """With no tokenizer yet, the result is good only for checking the fields."""
    backbone, stock = backbone_of(model_type), AutoConfig.for_model(model_type).to_dict()
    _check_fields(model_type, fields, [*stock, *backbone.other_config_fields])
    values = dict(fields)
    if tokenizer is not None:
        values |= {key: getattr(tokenizer, key) for key in TOKEN_ID_FIELDS if key in stock}
        needed, stated = id_count(tokenizer), fields.get("vocab_size")
        if stated is not None and stated < needed:
            log.warning(f"The config's vocab_size of {stated} is raised to the tokenizer's {needed}.")
        values["vocab_size"] = max(needed, stated or 0)
    else:
        values.pop("vocab_size", None)

    first = backbone.first_position(0 if tokenizer is None else tokenizer.pad_token_id)
    positions = values.setdefault(
        "max_position_embeddings", first + max(max_seq_length or 0, USUAL_POSITIONS)
    )
    if max_seq_length is not None and first + max_seq_length > positions:
        raise RecipeError(
            f"max_seq_length {max_seq_length} is past the model's {positions - first} positions. Lower it, "
            f"or set max_position_embeddings to {first + max_seq_length} in model_config."
        )
    try:
        config = AutoConfig.for_model(model_type, **values)
        _check_heads(config, backbone.rotary)
        with torch.device("meta"):
            AutoModelForMaskedLM.from_config(config)
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(
            f"model_config does not make a {model_type}: {summary(error)}. Correct it."
        ) from None
    return config


def _check_fields(model_type: str, fields: Mapping[str, Any], known: list[str]) -> None:
    for key, value in fields.items():
        if key not in known or key == "model_type":
            raise RecipeError(
                f"model_config cannot set '{key}' for {model_type}.{suggestion(key, set(known) - {key})}"
            )
        if key in ("is_decoder", "add_cross_attention") and value:
            raise RecipeError(f"model_config sets {key}, but masked LM needs an encoder. Remove it.")
    check_sizes(fields)


def check_sizes(fields: Mapping[str, Any]) -> None:
    for key in (*SIZE_FIELDS, "vocab_size", "max_position_embeddings"):
        if key in fields and not (type(fields[key]) is int and fields[key] > 0):
            raise RecipeError(f"{key} in model_config must be a whole number above 0, not '{fields[key]}'.")


def _check_heads(config: Any, rotary: bool) -> None:
    multiple = config.num_attention_heads * (2 if rotary else 1)  # rotation pairs up a head's dimensions
    if config.hidden_size % multiple:
        raise RecipeError(
            f"hidden_size {config.hidden_size} must be a multiple of {multiple} for "
            f"{config.num_attention_heads} attention heads. Change it or num_attention_heads in model_config."
        )


def check_pair_reach(config: Any, max_seq_length: int) -> None:
    if "full_attention" in getattr(config, "layer_types", ["full_attention"]):
        return
    if config.sliding_window * config.num_hidden_layers < max_seq_length - 1:
        raise RecipeError(
            "A pair task reads the first position, and with only sliding attention that position cannot "
            "see the whole row. Add a full_attention layer to layer_types, or set pair_task to none."
        )
