"""Turns intact sequences into a batch: the model's input, and labels at the targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.collation.schemes import Scheme, Targets, choose_tokens, scheme_for
from mlm_recipe.corpus.tokenization.vocabulary import maskable_table

UNSCORED = -100
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class MaskingProbabilities:
    targets: float  # of the real tokens
    mask: float  # of the targets
    random: float  # of the targets


@dataclass(frozen=True)
class Masker:
    """Every draw follows from the sequences' keys, so equal sequences give equal batches."""

    objective: str
    scheme: Scheme
    probabilities: MaskingProbabilities
    held_out_probabilities: MaskingProbabilities
    mask_id: int | None
    is_maskable: np.ndarray  # by id
    replacements: np.ndarray

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        objective: str,
        masking: str | Callable[..., Any],
        probabilities: MaskingProbabilities,
        held_out: MaskingProbabilities,
        never_mask: Sequence[str] | None,
    ) -> Self:
        is_maskable = maskable_table(tokenizer, None if objective == "clm" else never_mask)
        mask_id = None if objective == "clm" else tokenizer.mask_token_id
        return cls(
            objective,
            scheme_for(masking),
            probabilities,
            held_out,
            mask_id,
            is_maskable,
            np.flatnonzero(is_maskable),
        )

    def held_out(self) -> Self:
        return replace(self, scheme=choose_tokens, probabilities=self.held_out_probabilities)

    def batch(self, sequences: Sequences, probability: float | None = None) -> Batch:
        maskable = self.is_maskable.take(sequences.input_ids)
        if sequences.is_allowed is not None:
            maskable &= sequences.is_allowed
        if self.objective == "clm":
            # As in `transformers`, a label stands at its own token and the model looks one ahead.
            is_target = maskable & (sequences.position_ids > 0)
            arrays = {
                "input_ids": sequences.input_ids,
                "labels": np.where(is_target, sequences.input_ids, UNSCORED),
            }
        else:
            arrays = self._corrupt(
                sequences, self.scheme(sequences, maskable, probability or self.probabilities.targets)
            )
        optional = {"token_type_ids": sequences.token_type_ids, "next_sentence_label": sequences.pair_labels}
        arrays |= {"document_ids": sequences.document_ids, "position_ids": sequences.position_ids}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _corrupt(self, sequences: Sequences, targets: Targets) -> dict[str, np.ndarray]:
        at, keys = targets.at, sequences.keys
        probabilities, shape = self.probabilities, sequences.input_ids.shape
        corrupted, labels = sequences.input_ids.flatten(), np.full(sequences.input_ids.size, UNSCORED)
        labels[at] = corrupted[at]
        sequence = at // shape[1]
        sequence_start = sequence * shape[1]
        draw = uniform(hashed(Purpose.CORRUPTION, keys)[sequence], targets.first - sequence_start)
        corrupted[at[draw < probabilities.mask]] = self.mask_id
        swap = np.flatnonzero(
            (draw >= probabilities.mask) & (draw < probabilities.mask + probabilities.random)
        )
        address = hashed(Purpose.REPLACEMENT, keys)[sequence[swap]], at[swap] - sequence_start[swap]
        corrupted[at[swap]] = self.replacements[below(len(self.replacements), *address)]
        arrays = {"input_ids": corrupted, "labels": labels}
        if self.objective == "rtd":  # the generator samples with these, so no hardware detail enters
            arrays["sample_draws"] = np.zeros(len(labels), dtype=np.float32)
            arrays["sample_draws"][at] = uniform(hashed(Purpose.SAMPLE, keys)[sequence], at - sequence_start)
        return {name: array.reshape(shape) for name, array in arrays.items()}
