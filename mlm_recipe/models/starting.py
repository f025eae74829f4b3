"""The model that a run starts or resumes with."""

from pathlib import Path
from typing import Any

from transformers import set_seed

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.messages import log
from mlm_recipe.models.building import initialise, new_model
from mlm_recipe.models.init.new_tokens import place_new_tokens
from mlm_recipe.models.pretrained import pretrained_model
from mlm_recipe.models.pretraining import PretrainingModel


def starting_model(
    recipe: Recipe, corpus: Corpus, own_tokenizer: Any, checkpoint: Path | None
) -> PretrainingModel:
    set_seed(recipe.seed)
    tokenizer, texts = corpus.tokenizer, [(text.train.ids, text.weight) for text in corpus.trained]
    if recipe.model_name_or_path and checkpoint is not None:
        model = pretrained_model(recipe, str(checkpoint), tokenizer, tokenizer)
        model.load_side_heads(checkpoint)
    elif recipe.model_name_or_path:
        model = pretrained_model(recipe, recipe.model_name_or_path, tokenizer, own_tokenizer)
        model.favour_rare_tokens(corpus.token_counts)
        if model.is_retokenized:
            shared = f"{len(tokenizer) - len(model.new_ids):,} of its {len(tokenizer):,} tokens"
            log.info(f"The model gets a new tokenizer. It knows {shared}, which keep their embeddings.")
        if model.is_retokenized or model.new_ids:
            place_new_tokens(model, texts, corpus.token_counts)
        if heads := model.untrained_heads:
            advice = " For an ELECTRA discriminator, try objective rtd." * ("generator_predictions" in heads)
            log.warning(
                f"The model's files lack weights of {', '.join(heads)}, which start untrained.{advice}"
            )
    else:
        model = new_model(recipe, tokenizer, recipe.max_seq_length)
        if checkpoint is not None:
            model.load_weights(checkpoint)
    if recipe.attn_implementation != "auto":
        model.set_attention(recipe.attn_implementation)
    if checkpoint is None and not recipe.model_name_or_path:
        initialise(model, recipe, texts, corpus.token_counts)
    return model
