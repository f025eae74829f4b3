"""How long a text a new model can take, which is often far more than it was trained on."""

import numpy as np
import torch

from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.tokenization.vocabulary import ordinary_table
from mlm_recipe.models.model import PretrainingModel

TOKENS, BATCH_TOKENS, TARGET_EVERY, MOST_RISE = 2**14, 2**11, 7, 0.1


@torch.no_grad()
def working_length(model: PretrainingModel, corpus: Corpus, recipe: Recipe) -> int:
    """It is doubled for as long as the loss on the same targets stays near that at the trained length."""
    length, most = recipe.max_seq_length, model.backbone.most_positions(model.config)
    text, template = corpus.trained[0], Template.of(corpus.tokenizer, pair=False)
    store = text.held_out if len(text.held_out.ids) >= TOKENS else text.train
    if not model.objective.fills_masks or length >= most or len(store.ids) < 2 * most:
        return length
    ids = store.ids[: max(TOKENS, 2 * most)].astype(np.int64)
    is_target = (np.arange(len(ids)) % TARGET_EVERY == 0) & ordinary_table(corpus.tokenizer)[ids]
    inputs, labels = (
        np.where(is_target, corpus.tokenizer.mask_token_id, ids),
        np.where(is_target, ids, UNSCORED),
    )
    device, was_training = next(model.parameters()).device, model.training

    def loss(length: int) -> float:
        room, edges = template.room(length), (len(template.start), len(template.end))
        *whole, last = (slice(start, start + room) for start in range(0, len(ids), room))
        size, sums = max(1, BATCH_TOKENS // length), []
        for cuts in (*(whole[at : at + size] for at in range(0, len(whole), size)), [last]):
            pieces = [[*template.start, *inputs[cut], *template.end] for cut in cuts]
            wanted = [np.pad(labels[cut], edges, constant_values=UNSCORED) for cut in cuts]
            shown, true = (torch.from_numpy(np.array(each)).to(device) for each in (pieces, wanted))
            sums.append(
                model.predict(model.with_targets({"input_ids": shown, "labels": true})).scores.loss_sum
            )
        return float(sum(sums)) / max(1, is_target.sum())

    model.eval()
    trained = loss(length)
    while length < most and loss(min(2 * length, most)) <= trained + MOST_RISE:
        length = min(2 * length, most)
    model.train(was_training)
    return length
