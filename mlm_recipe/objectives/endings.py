"""Endings: a word's first piece must name the word's last one, two and three letters.

A tagger reads a word at its first piece, while most languages put the grammar at the end. Masked LM alone
gives an intact piece little reason to look there.
"""

from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, uniform
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.tokenization.vocabulary import Spelling, folded
from mlm_recipe.messages import RecipeError
from mlm_recipe.objectives.base import Arrays, AuxiliaryObjective, Loss, Sums, faded, summed

LETTERS, CLASSES = 3, 128  # endings are hashed to classes, so no language needs a list
ASKED_ONE_IN = 4  # of a sequence's positions
CUT_WORDS_FIRST = 0.5  # added to a draw from 0 to 1, of which the highest are asked
USUAL_WEIGHT, FADES_FROM = 1.6, 1e7  # tokens
FEWEST_OPENERS = 0.2  # of the vocabulary. With fewer, as in Chinese and DNA, spaces do not mark the words


class Endings(AuxiliaryObjective):
    losses = (
        Loss("ending", "ending", description="Endings: naming a word's last letters at its first piece"),
    )
    key, label_keys = "ending_loss_weight", ("ending_labels",)
    reads_all_positions, is_scored_held_out = True, False

    @property
    def _rival(self) -> str | None:
        if not self.recipe.main_objective.masks:
            return f"objective {self.recipe.objective}"
        return f"pair_task {self.recipe.pair_task}" if self.recipe.forms_pairs else None

    def check(self) -> None:
        if self._rival:
            raise RecipeError(f"{self.key} cannot go with {self._rival}. Give it as 0.")

    def with_open_keys(self, config: Any, tokens: float) -> Recipe:
        from mlm_recipe.models.backbones import backbone_of

        if self.recipe.ending_loss_weight is not None:
            return self.recipe
        suits = not self._rival and not backbone_of(config.model_type).is_general
        suits = suits and Spelling.of(self.tokenizer).opener_share >= FEWEST_OPENERS
        weight = faded(USUAL_WEIGHT, tokens, FADES_FROM) if suits else 0.0
        return self.recipe.replace(ending_loss_weight=weight)

    @property
    def loss_weights(self) -> dict[str, float]:
        return {self.name: self.recipe.ending_loss_weight or USUAL_WEIGHT}

    def set_up_batches(self) -> None:
        spelling = Spelling.of(self.tokenizer)
        words = [folded(text.removeprefix(" ")) for text in spelling.texts]
        self.is_letters = spelling.is_letters
        self.continues = self.is_letters & ~spelling.starts_with_space
        self.tails = np.array([word[::-1] for word in words], f"U{LETTERS}")[:, None].view(np.uint32)

    def before_masking(self, sequences: Sequences, negatives: Sequences) -> tuple[Sequences, Arrays]:
        ids, places = sequences.input_ids, np.arange(sequences.input_ids.shape[1])
        is_inner = self.continues[ids] & np.roll(self.is_letters[ids], 1, 1) & (places > 0)
        is_last = ~np.roll(is_inner, -1, 1)
        is_first = self.is_letters[ids] & ~is_inner
        draws = uniform(Purpose.ENDINGS, sequences.keys[:, None], places) + CUT_WORDS_FIRST * ~is_last
        asked = np.argsort(-draws * is_first, axis=1, kind="stable")[:, : max(1, len(places) // ASKED_ONE_IN)]
        lasts = np.minimum.accumulate(np.where(is_last, places, places[-1])[:, ::-1], 1)[:, ::-1]
        sequence = np.arange(len(ids))[:, None]
        last = lasts[sequence, asked]
        # The last letters come first. They lie in up to as many pieces.
        pieces = last[..., None] - np.arange(LETTERS)
        tails = self.tails[ids[sequence[..., None], pieces]] * (pieces >= asked[..., None])[..., None]
        tails = tails.reshape(*asked.shape, -1)
        letters = np.take_along_axis(tails, np.argsort(tails == 0, 2, kind="stable")[..., :LETTERS], 2)
        endings = (letters.astype(np.int64) << 21 * np.arange(LETTERS)).cumsum(2)
        labels = np.where(is_first[sequence, asked, None], below(CLASSES, Purpose.ENDINGS, endings), UNSCORED)
        return sequences, {"ending_positions": asked, "ending_labels": labels}

    def new_head(self, model: Any) -> Any:
        from torch import nn

        return nn.Linear(model.config.hidden_size, LETTERS * CLASSES)

    def sums(self, model: Any, batch: Batch, hidden: Any) -> Sums:
        from torch import arange
        from torch.nn.functional import cross_entropy

        from mlm_recipe.models.kernels.layers import pick

        positions, labels = batch["ending_positions"], batch["ending_labels"].flatten()
        starts = arange(len(hidden), device=hidden.device)[:, None] * hidden.shape[1]
        logits = model.ending_head(pick(hidden, (starts + positions).flatten())).view(-1, CLASSES).float()
        is_correct = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0] == logits.amax(1)
        return summed(
            self.name, cross_entropy(logits, labels, reduction="none"), is_correct, labels != UNSCORED
        )
