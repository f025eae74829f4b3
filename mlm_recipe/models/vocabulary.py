"""Gives a trained model rows for the words that its tokenizer has gained."""

from typing import Any

import torch

from mlm_recipe.corpus.tokenization.new_words import pieces_of
from mlm_recipe.corpus.tokenization.tokenizer import id_count, load_tokenizer
from mlm_recipe.messages import RecipeError


def own_tokenizer(name: str, given: Any, objective: str, vocab_size: int) -> Any:
    """The tokenizer that the model was trained with. `given` must be that one, or extend it."""
    try:
        own = load_tokenizer(name, objective)
    except RecipeError:
        own = given
    if not own.get_vocab().items() <= given.get_vocab().items():
        raise RecipeError(
            f"tokenizer_name numbers its tokens differently from the tokenizer of '{name}', so the trained "
            "embeddings would mean nothing. Leave it out, and add words with new_words or mined_words."
        )
    if id_count(own) > vocab_size:
        raise RecipeError(
            f"'{name}' has embeddings for {vocab_size:,} tokens, and its tokenizer has {id_count(own):,}. "
            "Use the tokenizer that it was trained with, and add words with new_words."
        )
    return own


@torch.no_grad()
def fit_vocabulary(stock: Any, tokenizer: Any, own: Any) -> None:
    """A new word starts as the mean of the pieces that spelt it, and as unlikely as the rarest of them."""
    known = own.get_vocab()
    new = {index: pieces_of(word, own) for word, index in tokenizer.get_vocab().items() if word not in known}
    if not new:
        return
    if id_count(tokenizer) > stock.get_input_embeddings().weight.shape[0]:
        stock.resize_token_embeddings(id_count(tokenizer), mean_resizing=False)
    output = stock.get_output_embeddings()
    for index, pieces in new.items():
        pieces = pieces or list(known.values())
        for layer in filter(None, (stock.get_input_embeddings(), output)):
            layer.weight[index] = layer.weight[pieces].mean(0)
        if getattr(output, "bias", None) is not None:
            output.bias[index] = output.bias[pieces].min()
