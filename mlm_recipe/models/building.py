"""The public model builder."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForMaskedLM

from mlm_recipe.config.checks import check_mix, checked_value
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.tokenization.tokenizer import check_tokenizer, ordinary_table
from mlm_recipe.models.backbones import backbone_of
from mlm_recipe.models.configuring import network_configs
from mlm_recipe.models.detection import ReplacedTokenDetector, discriminator_class
from mlm_recipe.models.general import GeneralLanguageModel
from mlm_recipe.models.language import LanguageModel, language_class
from mlm_recipe.models.pretraining import PretrainingModel


def build_model(
    model_type: str,
    tokenizer: Any,
    *,
    model_config: Mapping[str, Any] | None = None,
    objective: str = "mlm",
    pair_task: str = "none",
    max_seq_length: int | None = None,
    generator_size: float = 0.25,
    generator_config: Mapping[str, Any] | None = None,
    rtd_loss_weight: float = 50.0,
    bidirectional_clm: bool = False,
) -> PretrainingModel:
    """A new model with stock initial weights, sized for the tokenizer.

    Args:
        model_type: "bert", "roberta", "albert", "electra", "modernbert" or, for "clm", "gpt2".
        tokenizer: Gives the vocabulary size and the special ids.
        model_config: Fields of the stock config. The rest keep their stock defaults.
        objective: "mlm", "rtd" or "clm". Give the collator the same one.
        pair_task: "nsp" or "sop" adds a pair head.
        max_seq_length: The longest sequence, if the position table should be checked or sized for it.
        generator_size: For "rtd", the generator's width as a share of the model's.
        generator_config: For "rtd", fields of the generator's ELECTRA config.
        rtd_loss_weight: For "rtd", the weight of the discriminator's loss.
        bidirectional_clm: For "clm", allows an encoder, which learns only to copy the answer.
    """
    keys = {"objective": objective, "pair_task": pair_task, "bidirectional_clm": bidirectional_clm}
    checked = {
        key: checked_value(key, value)
        for key, value in (
            keys | {"generator_size": generator_size, "rtd_loss_weight": rtd_loss_weight}
        ).items()
    }
    recipe = Recipe(
        model_type=model_type,
        model_config=dict(model_config or {}),
        generator_config=dict(generator_config or {}),
        **checked,
    )
    check_mix(recipe.objective, recipe.pair_task)
    check_tokenizer(tokenizer, recipe.objective)
    return new_model(recipe, tokenizer, max_seq_length)


def new_model(recipe: Recipe, tokenizer: Any, max_seq_length: int | None) -> PretrainingModel:
    """The recipe has a `model_type`."""
    config, *generator_config = network_configs(recipe, tokenizer, max_seq_length)
    if recipe.objective != "rtd":
        stock = language_class(config, recipe.pair_task != "none").from_config(config)
        return with_objective(recipe, tokenizer, stock)
    kind = discriminator_class(config)
    stock = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    return with_objective(recipe, tokenizer, stock, AutoModelForMaskedLM.from_config(*generator_config))


def with_objective(recipe: Recipe, tokenizer: Any, stock: Any, generator: Any = None) -> PretrainingModel:
    """Wraps stock models, new or trained."""
    has_pair_task, mask_id = recipe.pair_task != "none", tokenizer.mask_token_id
    if recipe.objective == "rtd":
        filler = LanguageModel(generator, "mlm", False, mask_id)
        return ReplacedTokenDetector(
            stock, filler, recipe.rtd_loss_weight, has_pair_task, ordinary_table(tokenizer)
        )
    kind = GeneralLanguageModel if backbone_of(stock.config.model_type).is_general else LanguageModel
    return kind(stock, recipe.objective, has_pair_task, mask_id)
