"""What follows from a run's length: its pair tasks, and its defences against learning the text by heart."""

from typing import Any

from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import CONTRAST_LOSS_WEIGHT, COPY_LOSS_WEIGHT, Recipe
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import backbone_of, shape_of
from mlm_recipe.models.init.attention import FEWEST_IDS
from mlm_recipe.models.pooling import has_pooling
from mlm_recipe.optim.optimizers import BASE_WEIGHT_DECAY

COPY_SHARE, SHARE_FADES_FROM, WEIGHTS_FADE_FROM = 0.25, 1e6, 2e7  # tokens
ADAPTING_COPY_SHARE, FORGETS_FROM_TOKENS, FORGETS_UP_TO_WIDTH = 0.1, 2e6, 256
FRESH_EPOCHS = 10  # each epoch has other targets, so up to here the text is nearly as good as new
MOST_WEIGHT_DECAY, MOST_DROPOUT, FULL_DROPOUT_EPOCHS = 1.0, 0.1, 100


def with_pair_tasks(recipe: Recipe, tokenizer: Any, config: Any, tokens: float) -> Recipe:
    """Comparing texts is soon learned, and then only takes from learning the language. So both tasks fade."""
    copy_share, contrast_share = recipe.copy_share, recipe.contrast_share
    suits = recipe.objective != "clm" and recipe.pair_task == "none" and len(tokenizer) >= FEWEST_IDS
    if copy_share is None:
        copy_share = _rounded(COPY_SHARE * min(1, SHARE_FADES_FROM / tokens) ** 0.25)
        if name := recipe.model_name_or_path:
            copy_share = min(copy_share, ADAPTING_COPY_SHARE) * _forgets_comparing(name, config, tokens)
        copy_share = min(copy_share, 1 - (contrast_share or 0)) * (suits and _forms_pairs(tokenizer))
    if contrast_share is None:
        contrast_share = round(1 - copy_share, 6) * suits
    recipe, left = (
        recipe.replace(copy_share=copy_share, contrast_share=contrast_share),
        min(1, WEIGHTS_FADE_FROM / tokens) ** 0.5,
    )
    if copy_share and not recipe.copy_loss_weight:
        recipe = recipe.replace(copy_loss_weight=_rounded(COPY_LOSS_WEIGHT * left))
    if contrast_share and not recipe.contrast_loss_weight:
        recipe = recipe.replace(contrast_loss_weight=_rounded(CONTRAST_LOSS_WEIGHT * left))
    return recipe


def _forgets_comparing(name: str, config: Any, tokens: float) -> bool:
    """A narrow model adapts at a high rate, and soon loses that skill. An embedding model has its own way."""
    is_at_risk = tokens >= FORGETS_FROM_TOKENS and not backbone_of(config.model_type).is_general
    return is_at_risk and shape_of(config).width <= FORGETS_UP_TO_WIDTH and not has_pooling(name)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _forms_pairs(tokenizer: Any) -> bool:
    try:
        return bool(Template.of(tokenizer, pair=True))
    except RecipeError:
        return False


def with_regularisation(recipe: Recipe, pinned: dict[str, Any], epochs: float) -> Recipe:
    """`pinned` are the config fields that the user set."""
    repeats = max(1.0, epochs / FRESH_EPOCHS)
    if recipe.weight_decay is None:
        recipe = recipe.replace(weight_decay=_rounded(min(MOST_WEIGHT_DECAY, BASE_WEIGHT_DECAY * repeats)))
    if recipe.ready_for_finetuning is None:
        is_stated = any("drop" in name or name == "tie_word_embeddings" for name in pinned)
        recipe = recipe.replace(ready_for_finetuning=recipe.objective != "clm" and not is_stated)
    if recipe.model_name_or_path:
        return recipe
    dropout = round(MOST_DROPOUT * min(1, (repeats - 1) / (FULL_DROPOUT_EPOCHS / FRESH_EPOCHS - 1)), 2)
    fields = dict.fromkeys(set(backbone_of(str(recipe.model_type)).dropout_fields) - pinned.keys(), dropout)
    return recipe.replace(model_config=recipe.model_config | dict(sorted(fields.items())))


def advise_on_text(recipe: Recipe, epochs: float | None) -> None:
    """Says when the text, and not the budget, is what holds a run back."""
    if epochs is None or epochs <= min(FRESH_EPOCHS, 0.99 * recipe.most_epochs):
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
