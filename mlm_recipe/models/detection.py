"""Replaced-token detection (ELECTRA): a generator fills the masks, and the model finds its fakes."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, ElectraForPreTraining

from mlm_recipe.models.inputs import Inputs
from mlm_recipe.models.kernels.cross_entropy import Sampling
from mlm_recipe.models.language import LanguageModel
from mlm_recipe.models.model import PretrainingModel, SideHead, Sums
from mlm_recipe.run_outputs import GENERATOR_FOLDER


def discriminator_class(config: Any) -> Any:
    return ElectraForPreTraining if config.model_type == "electra" else AutoModel


class ReplacedTokenDetector(PretrainingModel):
    is_real: Tensor

    def __init__(
        self,
        stock: Any,
        generator: LanguageModel,
        weight: float,
        pair_task: str,
        is_ordinary: np.ndarray,
    ) -> None:
        super().__init__(stock, "rtd", {"mlm": 1.0, "rtd": weight}, pair_task, lacks_pair_head=True)
        is_electra = isinstance(stock, ElectraForPreTraining)
        self.rtd_head = None if is_electra else SideHead(self.config, 1, nn.GELU())
        self.generator = generator
        is_real = np.pad(is_ordinary, (0, self.config.vocab_size - len(is_ordinary)))
        self.register_buffer("is_real", torch.from_numpy(is_real), persistent=False)
        if is_electra:  # with positions and segments; other backbones add those in their own ways
            generator.stock.electra.embeddings = stock.electra.embeddings
        generator.stock.set_input_embeddings(stock.get_input_embeddings())
        generator.stock.get_output_embeddings().weight = stock.get_input_embeddings().weight
        if (pooler := getattr(stock, "pooler", None)) is not None:
            pooler.requires_grad_(False)  # nothing trains it, but the stock class expects it

    @property
    def networks(self) -> list[PretrainingModel]:
        return [self, self.generator]

    def fill(self, inputs: Inputs) -> tuple[Sums, Tensor]:
        """The generator's sums, and the sequences with its samples at the targets."""
        if inputs.sample_draws is None:
            draws = torch.rand(len(inputs.targets), device=inputs.targets.device)
        else:
            draws = inputs.sample_draws.flatten()[inputs.targets]
        alone = dataclasses.replace(inputs, pair_labels=None, copy_labels=None, contrast_labels=None)
        sums, scores = self.generator.predict(alone, Sampling(draws, self.is_real))
        return sums, _put(inputs.input_ids, inputs.targets, scores.samples)

    def _sums(self, inputs: Inputs) -> Sums:
        sums, filled = self.fill(inputs)
        original = _put(inputs.input_ids, inputs.targets, inputs.target_labels)
        hidden = self.encode(filled, **inputs.layout)
        head = self.stock.discriminator_predictions if self.rtd_head is None else self.rtd_head
        logits = head(hidden).float().view(filled.shape)
        is_scored, is_replaced = self.is_real[original], filled != original
        losses = nn.functional.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="none")
        is_flagged = (logits > 0) & is_scored
        sums |= {
            "rtd_loss_sum": (losses * is_scored).sum(),
            "rtd_count": is_scored.sum(),
            "rtd_correct": ((is_flagged == is_replaced) & is_scored).sum(),
            "rtd_replaced": (is_replaced & is_scored).sum(),
            "rtd_flagged": is_flagged.sum(),
            "rtd_caught": (is_flagged & is_replaced).sum(),
        }
        if inputs.pair_labels is not None and self.pair_head is not None:
            sums |= self._pair_sums(self.pair_head(hidden[:, 0]), inputs.pair_labels)
        return sums | self._pooled_sums(hidden, inputs)

    def save_pretrained(self, folder: str | Path) -> None:
        super().save_pretrained(folder)
        self.generator.save_pretrained(Path(folder, GENERATOR_FOLDER))

    def load_weights(self, folder: str | Path) -> None:
        self.generator.load_weights(Path(folder, GENERATOR_FOLDER))
        super().load_weights(folder)


def _put(ids: Tensor, at: Tensor, values: Tensor) -> Tensor:
    return ids.flatten().index_copy(0, at, values).view(ids.shape)
