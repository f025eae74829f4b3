"""The model: a network, its objectives and their heads."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import ModelOutput

from mlm_recipe.collation.masking import Batch
from mlm_recipe.config.objectives import auxiliary_classes, objectives_of
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.kernels.attention import TUNED
from mlm_recipe.models.kernels.flash import document_edges
from mlm_recipe.models.network import Network
from mlm_recipe.models.pooling import with_length_limit

POSITION_BANDS = 5
WITHOUT_CUDA_GRAPHS = {  # PyTorch's issue 169545
    ("mode", "reduce-overhead"): "default",
    ("mode", "max-autotune"): "max-autotune-no-cudagraphs",
    ("backend", "cudagraphs"): "aot_eager",
}


@dataclass
class PretrainingOutput(ModelOutput):
    """`loss` is the weighted sum of the mean losses. The values of `sums` add up across batches."""

    loss: Tensor | None = None
    sums: dict[str, Any] | None = None


class PretrainingModel(Network):
    """Its children are `stock`, each objective's head, and any further network, such as a generator."""

    main_input_name = "input_ids"
    accepts_loss_kwargs = False  # or a stock Trainer would take `**others` for its own count of items

    def __init__(self, recipe: Recipe, tokenizer: Any, stock: Any, *other_stocks: Any) -> None:
        objectives = objectives_of(recipe, tokenizer)
        super().__init__(stock, objectives[0].offset, objectives[0].fills_masks)
        self.recipe, self.objectives, self.objective = recipe, objectives, objectives[0]
        self.loss_weights = dict(item for each in objectives for item in each.loss_weights.items())
        self.untrained_heads: list[str] = []  # of a trained model, those that its files lacked
        self.new_ids: list[int] = []  # of a trained model, the tokens that it has not met
        self.is_retokenized = self.has_random_head = False
        self.pooling_files: dict[str, bytes] = {}  # of a trained model, to be saved with it again
        for objective in sorted(objectives, key=lambda each: each.head_order):
            objective.attach(self, list(other_stocks))

    def networks_in(self, folder: str | Path) -> dict[Path, Network]:
        """Each network by where it is saved."""
        others = {Path(folder, name): x for name, x in self.named_children() if isinstance(x, Network)}
        return {Path(folder): self, **others}

    @property
    def networks(self) -> list[Network]:
        """The last has the vocabulary head."""
        return list(self.networks_in("").values())

    def note_counts(self, token_counts: Any) -> None:
        for objective in self.objectives:
            objective.note_counts(self, token_counts)

    def grow_context(self, length: int) -> None:
        """Held-out losses are then told by position, in bands that double up to the second half."""
        self.pooling_files = with_length_limit(self.pooling_files, length)
        starts = {0, *(length >> halvings for halvings in range(1, POSITION_BANDS))}
        self.networks[-1].position_bands = sorted(starts)

    def use_fast_paths(self, paths: Collection[str]) -> None:
        for network in self.networks:
            network.take_paths(frozenset(paths))

    def set_attention(self, implementation: str) -> None:
        """One of the stock implementations, in place of ours."""
        for network in self.networks:
            network.stock.set_attn_implementation(implementation)

    def compile_backbone(self, **settings: Any) -> None:
        """`torch.compile` for the layers and the loss. Names and saved weights stay stock."""
        for (key, asked), taken in WITHOUT_CUDA_GRAPHS.items():
            if settings.get(key) == asked:
                log.warning(f"{asked} needs CUDA graphs, which break where gradients add up. Using {taken}.")
                settings[key] = taken
        for network in self.networks:
            network.compiling = settings
        self.use_fast_paths(self.paths_in_use | {"compile"})

    @property
    def paths_in_use(self) -> frozenset[str]:
        paths = frozenset().union(*(network.fast_paths for network in self.networks))
        return paths if self.config._attn_implementation == TUNED else paths - {"attention", "flash"}

    def with_positions(self, batch: Batch) -> Batch:
        """Adds what `forward` would otherwise wait for the device to find. The batch is still the host's."""
        batch = self.with_targets(batch)
        uses_flash = "document_ids" in batch and "flash" in self.paths_in_use
        edges = document_edges(batch["document_ids"]) if uses_flash else None
        return batch if edges is None else batch | {"document_edges": edges}

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        divisors: Tensor | None = None,
        **others: Tensor | None,
    ) -> PretrainingOutput:
        """Takes a stock batch, or a packed one with `document_ids` and `position_ids` from 0.

        Each objective finds its own tensors among the `others`. `divisors` stand in for this batch's own
        counts, one for each of `loss_weights`.
        """
        others.update(input_ids=input_ids, labels=labels, attention_mask=attention_mask)
        others.update(token_type_ids=token_type_ids)
        batch = self.with_targets({key: value for key, value in others.items() if value is not None})
        self._check_labels(batch)
        scored = [each for each in self.objectives if each.labels_in(batch) is not None]
        reads = "first" if any(each.forms_pairs for each in scored) else None
        reads = "all" if any(each.reads_all_positions for each in scored) else reads
        sums, hidden = self.objective.forward(self, batch, reads)
        for objective in scored:
            sums |= objective.sums(self, batch, hidden)
        terms = []
        for number, (name, weight) in enumerate(self.loss_weights.items()):
            if f"{name}_loss_sum" in sums:
                own = sums[f"{name}_count"]
                divisor = torch.as_tensor(own).clamp(min=1) if divisors is None else divisors[number]
                terms.append(weight * sums[f"{name}_loss_sum"] / divisor)
        return PretrainingOutput(sum(terms[1:], terms[0]), sums)

    def _check_labels(self, batch: Batch) -> None:
        for kind in auxiliary_classes():
            label, has_labels = kind.losses[-1].label, not batch.keys().isdisjoint(kind.label_keys)
            if kind.is_wanted(self.recipe):
                if self.training and not has_labels:
                    raise RecipeError(
                        f"The model's {kind.key} is {kind.setting(self.recipe)}, but the batch has no "
                        f"{label} labels, so that head would never train. Give the collator the same."
                    )
            elif has_labels and (self.training or kind.is_scored_held_out):
                raise RecipeError(
                    f"The batch has {label} labels but the model has no such head. Build it with {kind.key}."
                )

    def _side_heads(self, folder: str | Path) -> dict[Path, nn.Module]:
        heads = {name: child for name, child in self.named_children() if name.endswith("_head")}
        return {Path(folder, f"{name}.safetensors"): head for name, head in heads.items()}

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a stock checkpoint, with a file for each head that the stock class lacks."""
        for place, network in self.networks_in(folder).items():
            network.stock.save_pretrained(place)
        for path, head in self._side_heads(folder).items():
            save_file(head.state_dict(), path)

    def load_weights(self, folder: str | Path) -> None:
        """The reverse of `save_pretrained`."""
        for place, network in reversed(self.networks_in(folder).items()):
            network.load_stock_weights(place)
        self.load_side_heads(folder)

    def load_side_heads(self, folder: str | Path) -> None:
        for path, head in self._side_heads(folder).items():
            head.load_state_dict(load_file(path))

    def recompute_activations(self) -> None:
        is_renamed = hasattr(self.stock, "activation_checkpointing_enable")
        getattr(self, f"{'activation' if is_renamed else 'gradient'}_checkpointing_enable")()

    def __getattr__(self, name: str) -> Any:
        # The Trainer calls this switch, under a name that depends on its version.
        if name.endswith("_checkpointing_enable"):
            return lambda *args, **keys: [getattr(each.stock, name)(*args, **keys) for each in self.networks]
        return super().__getattr__(name)
