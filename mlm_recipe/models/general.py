"""Any other `AutoModelForMaskedLM`, through its own forward pass: no packing, and all the logits."""

import torch

from mlm_recipe.models.inputs import Inputs
from mlm_recipe.models.kernels.cross_entropy import Sampling, Scores
from mlm_recipe.models.kernels.layers import compiled
from mlm_recipe.models.language import LanguageModel
from mlm_recipe.models.model import Sums


class GeneralLanguageModel(LanguageModel):
    def predict(self, inputs: Inputs, sampling: Sampling | None = None) -> tuple[Sums, Scores]:
        mask = None if inputs.document_ids is None else (inputs.document_ids > 0).long()
        given = {"input_ids": inputs.input_ids, "attention_mask": mask}
        output = self._compiled(self.stock, **given) if self._compiled else self.stock(**given)
        logits = output.logits[:, : inputs.input_ids.shape[1]].flatten(0, 1)[inputs.targets].float()
        labels = inputs.target_labels
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        scores = Scores(losses.sum(), losses.detach(), logits.argmax(1) == labels, labels[:0])
        return self._exact_sums(inputs, labels, scores), scores

    def _take_paths(self, paths: frozenset[str]) -> None:
        self.fast_paths = paths & {"compile"}
        self._compiled = compiled(type(self.stock).forward, self._compiling) if self.fast_paths else None
