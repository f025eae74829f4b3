"""Any other `AutoModelForMaskedLM`, through its own forward pass: no packing, and all the logits."""

from typing import Any

import torch

from mlm_recipe.models.cross_entropy import Sampling, Scores
from mlm_recipe.models.language import LanguageModel
from mlm_recipe.models.pretraining import Inputs, Sums


class GeneralLanguageModel(LanguageModel):
    def predict(self, inputs: Inputs, sampling: Sampling | None = None) -> tuple[Sums, Scores]:
        mask = None if inputs.document_ids is None else (inputs.document_ids > 0).long()
        output = (self._compiled or self.stock)(input_ids=inputs.input_ids, attention_mask=mask)
        logits = output.logits[:, : inputs.input_ids.shape[1]].flatten(0, 1)[inputs.targets].float()
        labels = inputs.labels.take(inputs.targets)
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        scores = Scores(losses.sum(), losses.detach(), logits.argmax(1) == labels, labels[:0])
        return self._exact_sums(inputs, labels, scores), scores

    def compile_backbone(self, **settings: Any) -> None:
        self._compiled = torch.compile(self.stock.__call__, **settings)
