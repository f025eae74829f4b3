"""A run's defences against learning its text by heart."""

from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import log
from mlm_recipe.models.backbones import Backbone
from mlm_recipe.optim.optimizers import BASE_WEIGHT_DECAY

FRESH_EPOCHS = 10  # each epoch has other targets, so up to here the text is nearly as good as new
MOST_WEIGHT_DECAY, MOST_DROPOUT, FULL_DROPOUT_EPOCHS = 1.0, 0.1, 100


def with_regularisation(recipe: Recipe, pinned: dict[str, Any], epochs: float, backbone: Backbone) -> Recipe:
    """`pinned` are the config fields that the user set."""
    repeats = max(1.0, epochs / FRESH_EPOCHS)
    if recipe.weight_decay is None:
        decay = min(MOST_WEIGHT_DECAY, BASE_WEIGHT_DECAY * repeats)
        recipe = recipe.replace(weight_decay=float(f"{decay:.2g}"))
    if recipe.ready_for_finetuning is None:
        is_stated = any("drop" in name or name == "tie_word_embeddings" for name in pinned)
        is_encoder = bool(recipe.main_objective.masks or recipe.teacher)
        recipe = recipe.replace(ready_for_finetuning=is_encoder and not is_stated)
    # A student's targets differ with every crop. A trained model gets its dropout back only if it is readied.
    is_relearning = recipe.ready_for_finetuning and not recipe.tokenizer_source and not backbone.is_general
    if recipe.teacher or (recipe.model_name_or_path and not is_relearning):
        return recipe
    dropout = round(MOST_DROPOUT * min(1, (repeats - 1) / (FULL_DROPOUT_EPOCHS / FRESH_EPOCHS - 1)), 2)
    fields = dict.fromkeys(set(backbone.dropout_fields) - pinned.keys(), dropout)
    return recipe.replace(model_config=recipe.model_config | dict(sorted(fields.items())))


def advise_on_text(recipe: Recipe, epochs: float | None) -> None:
    """Says when the text, and not the budget, is what holds a run back."""
    if recipe.teacher or epochs is None or epochs <= min(FRESH_EPOCHS, 0.99 * recipe.most_epochs):
        return
    advice = "More text would help more than more time."
    if epochs >= 0.99 * recipe.most_epochs:
        log.info(
            f"The run ends after {recipe.epoch_limit:g} epochs (epoch_limit), with some of its budget "
            f"left. {advice}"
        )
    elif round(epochs) > Recipe.epoch_limit:
        log.warning(
            f"This run reads its text about {epochs:,.0f} times, and past {Recipe.epoch_limit:g} a model "
            f"mostly learns it by heart. {advice} Otherwise, shorten the budget."
        )
    else:
        log.info(
            f"Past {FRESH_EPOCHS} epochs each teaches less, and this run has about {epochs:.0f}. {advice}"
        )
