"""`mlm-recipe fill-mask`."""

import json
import re
from collections.abc import Iterator

import torch

from mlm_recipe.commands.terminal import aligned
from mlm_recipe.config.command_options import FillMaskOptions
from mlm_recipe.evaluation.examples import best_guesses
from mlm_recipe.evaluation.scorer import Scorer
from mlm_recipe.messages import RecipeError
from mlm_recipe.training.process_settings import no_loading_bars


def fill_mask(model: str, text: str, options: FillMaskOptions, as_json: bool) -> Iterator[str]:
    with no_loading_bars():
        scorer = Scorer(model, {})
    if scorer.recipe.objective == "clm":
        raise RecipeError(f"'{model}' is a decoder, which fills no masks. Choose an encoder.")
    tokenizer = scorer.tokenizer
    text = re.sub(r"\[MASK\]|<mask>", lambda _: tokenizer.mask_token, text, flags=re.IGNORECASE)
    ids = torch.tensor([tokenizer.encode(text, verbose=False)], device=scorer.device)
    if tokenizer.mask_token_id not in ids:
        raise RecipeError("The text has no [MASK]. Put one where the model should guess.")
    if ids.shape[1] > scorer.longest:
        raise RecipeError(
            f"The text has {ids.shape[1]} tokens, and the model takes {scorer.longest}. Shorten it."
        )
    with torch.no_grad():
        logits = scorer.model.stock(input_ids=ids)[0][ids == tokenizer.mask_token_id]
    masks = [best_guesses(row, tokenizer, options.top_k) for row in logits]
    if as_json:
        yield json.dumps(
            [
                [{"token": word, "probability": probability} for word, probability in guesses]
                for guesses in masks
            ]
        )
        return
    for number, guesses in enumerate(masks, start=1):
        yield from aligned(
            [[f"Mask {number}", ""], *([f"  {word}", f"{probability:.1%}"] for word, probability in guesses)]
        )
