"""What the models of all objectives share: a stock backbone on packed sequences, a pair head, and saving."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import ModelOutput

from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.backbones import Backbone, backbone_of, has_segment_embeddings, is_causal
from mlm_recipe.models.inputs import Inputs
from mlm_recipe.models.kernels.attention import TUNED, document_masks
from mlm_recipe.models.kernels.cross_entropy import compute_dtype
from mlm_recipe.models.kernels.flash import document_edges, suits_flash
from mlm_recipe.models.kernels.layers import pick, set_layer_forwards
from mlm_recipe.models.kernels.pointwise import set_bfloat16_activations, use_quick_dropout
from mlm_recipe.models.kernels.rotary import RotaryAttention
from mlm_recipe.models.pair_heads import ContrastHead, CopyHead, log_rarity

Sums = dict[str, Any]
PORTABLE_PATHS = ("attention", "last_layer", "loss")  # the fast paths that every device can take


@dataclass
class PretrainingOutput(ModelOutput):
    """`loss` is the weighted sum of the tasks' mean losses. The values of `sums` add up across batches."""

    loss: Tensor | None = None
    sums: Sums | None = None


class SideHead(nn.Module):
    """A small classifier that the stock class lacks. It is saved beside the model."""

    def __init__(self, config: Any, classes: int, activation: nn.Module) -> None:
        super().__init__()
        self.dense, self.activation = nn.Linear(config.hidden_size, config.hidden_size), activation
        self.classifier = nn.Linear(config.hidden_size, classes)
        for layer in (self.dense, self.classifier):
            nn.init.normal_(layer.weight, std=config.initializer_range)
            nn.init.zeros_(layer.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.classifier(self.activation(self.dense(hidden)))


class PretrainingModel(nn.Module):
    """Wraps `stock`, the `transformers` model that holds the weights and is what gets saved."""

    main_input_name = "input_ids"

    def __init__(
        self,
        stock: Any,
        objective: str,
        loss_weights: dict[str, float],
        pair_task: str,
        lacks_pair_head: bool,
    ) -> None:
        super().__init__()
        self.stock, self.config = stock, stock.config
        self.objective, self.pair_task = objective, pair_task
        self.loss_weights = loss_weights | ({} if pair_task == "none" else {"pair": 1.0})
        self.fast_paths: frozenset[str] = frozenset()
        self._compiling: dict[str, Any] = {}  # the arguments of `torch.compile`
        self.untrained_heads: list[str] = []  # of a trained model, those that its files lacked
        self.new_ids: list[int] = []  # of a trained model, the tokens that it has not met
        self.is_retokenized = False
        self.position_bands: Sequence[
            int
        ] = ()  # where each starts, if held-out losses are wanted by position
        self.pooling_files: dict[str, bytes] = {}  # of a trained model, to be saved with it again
        self.pair_head = (
            SideHead(self.config, 2, nn.Tanh()) if lacks_pair_head and pair_task != "none" else None
        )
        self.copy_head: CopyHead | None = None
        self.contrast_head: ContrastHead | None = None
        # These change how the stock model computes, not what it computes or saves.
        use_quick_dropout(self.stock)
        if self.backbone.rotary:
            for layer in self.stock.base_model.layers:
                layer.attn.__class__ = RotaryAttention
        self._take_paths(frozenset(PORTABLE_PATHS))

    def use_fast_paths(self, paths: Collection[str]) -> None:
        """Those of `FAST_PATHS` that a network lacks are left out for it."""
        for network in self.networks:
            network._take_paths(frozenset(paths))

    def _take_paths(self, paths: frozenset[str]) -> None:
        if self.objective != "mlm" or self.backbone.narrowed_layer is None:
            paths -= {"last_layer"}
        if "attention" not in paths or not suits_flash(self.config):
            paths -= {"flash"}
        if ("attention" in paths) != (self.config._attn_implementation == TUNED):
            self.stock.set_attn_implementation(TUNED if "attention" in paths else "sdpa")
        set_bfloat16_activations(self.stock.base_model, "bf16_activations" in paths)
        layers = self.stock.base_model.get_submodule(self.backbone.layers)
        set_layer_forwards(
            layers, self.backbone.narrowed_layer, self._compiling if "compile" in paths else None
        )
        self.fast_paths = paths

    def set_attention(self, implementation: str) -> None:
        """One of the stock implementations, in place of ours."""
        for network in self.networks:
            network.stock.set_attn_implementation(implementation)

    def compile_backbone(self, **settings: Any) -> None:
        """`torch.compile` for the layers and the loss. Names and saved weights stay stock."""
        for network in self.networks:
            network._compiling = settings
        self.use_fast_paths(self.paths_in_use | {"compile"})

    @property
    def paths_in_use(self) -> frozenset[str]:
        paths = frozenset().union(*(network.fast_paths for network in self.networks))
        return paths if self.config._attn_implementation == TUNED else paths - {"attention", "flash"}

    def add_pair_heads(self, copy_weight: float, contrast_weight: float) -> None:
        """For each of the two tasks that has a weight."""
        embeddings = self.stock.get_input_embeddings()
        if copy_weight:
            self.copy_head, self.loss_weights["copy"] = CopyHead(self.config, embeddings), copy_weight
        if contrast_weight:
            self.contrast_head = ContrastHead(self.config, embeddings, self.networks[-1].mask_id)
            self.loss_weights["contrast"] = contrast_weight

    @torch.no_grad()
    def favour_rare_tokens(self, token_counts: np.ndarray) -> None:
        """In both tasks, since two texts that share a rare word have more in common."""
        for head in (self.copy_head, self.contrast_head):
            if head is not None:
                head.log_weights[: len(token_counts)] = log_rarity(torch.from_numpy(token_counts))

    @property
    def backbone(self) -> Backbone:
        return backbone_of(self.config.model_type)

    @property
    def networks(self) -> list["PretrainingModel"]:
        """This one and any generator. The last has the vocabulary head."""
        return [self]

    def find_targets(self, labels: Tensor) -> Tensor:
        """Flat positions."""
        is_target = labels != UNSCORED
        if self.objective == "clm":  # a stock collator labels the first token too, which nothing predicts
            is_target[:, 0] = False
        return is_target.flatten().nonzero()[:, 0]

    def with_positions(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds what `forward` would otherwise wait for the device to find. The batch is still the host's."""
        found = {"targets": self.find_targets(batch["labels"])}
        documents = batch.get("document_ids", batch.get("attention_mask"))
        edges = document_edges(documents) if documents is not None and "flash" in self.paths_in_use else None
        return {**batch, **found} | ({} if edges is None else {"document_edges": edges})

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        sentence_order_label: Tensor | None = None,
        document_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        targets: Tensor | None = None,
        candidates: Tensor | None = None,
        log_q_correction: Tensor | None = None,
        sample_draws: Tensor | None = None,
        divisors: Tensor | None = None,
        copy_labels: Tensor | None = None,
        match_labels: Tensor | None = None,
        contrast_labels: Tensor | None = None,
        nearby_ids: Tensor | None = None,
        negative_ids: Tensor | None = None,
        document_edges: Tensor | None = None,
    ) -> PretrainingOutput:
        """Takes a stock batch, or a packed one with `document_ids` and `position_ids` from 0.

        `targets` and `document_edges` come from `with_positions`, or else the host waits.
        `candidates` are the sorted ids of a sampled softmax, whose logits get `log_q_correction`.
        `divisors` stand in for this batch's own counts, one for each of `loss_weights`.
        """
        inputs = Inputs(
            input_ids,
            labels,
            self.find_targets(labels) if targets is None else targets,
            attention_mask if document_ids is None else document_ids,
            position_ids,
            token_type_ids,
            sentence_order_label if next_sentence_label is None else next_sentence_label,
            candidates,
            log_q_correction,
            sample_draws,
            copy_labels,
            match_labels,
            contrast_labels,
            None if nearby_ids is None or negative_ids is None else (nearby_ids, negative_ids),
            document_edges,
        )
        for task, given in (("copy", copy_labels), ("contrast", contrast_labels)):
            if self.training and (given is not None) != (task in self.loss_weights):
                raise RecipeError(
                    f"Only one of the model and the collator has a {task}_share. Give it to both."
                )
        if inputs.pair_labels is not None and "pair" not in self.loss_weights:
            raise RecipeError(
                "The batch has pair labels but the model has no pair head. Build it with pair_task."
            )
        if inputs.pair_labels is None and self.pair_task != "none" and self.training:
            raise RecipeError(
                f"The model's pair_task is {self.pair_task}, but the batch has no pair labels, so its pair "
                "head would never train. Give the collator the same pair_task, or the model none."
            )
        sums, terms = self._sums(inputs), []
        for number, (task, weight) in enumerate(self.loss_weights.items()):
            if f"{task}_loss_sum" in sums:
                own = sums[f"{task}_count"]
                divisor = torch.as_tensor(own).clamp(min=1) if divisors is None else divisors[number]
                terms.append(weight * sums[f"{task}_loss_sum"] / divisor)
        return PretrainingOutput(sum(terms[1:], terms[0]), sums)

    def _sums(self, inputs: Inputs) -> Sums:
        """At least `TASK_loss_sum` and `TASK_count` for each task."""
        raise NotImplementedError

    def joins_dense_gradient(self, weight: Tensor) -> bool:
        """Whether a sparse gradient would be added to the input embeddings' own, which spares a dense one."""
        return weight.is_cpu and weight is self.stock.get_input_embeddings().weight

    def _pair_sums(self, logits: Tensor, labels: Tensor) -> Sums:
        return {
            "pair_loss_sum": nn.functional.cross_entropy(logits.float(), labels, reduction="sum"),
            "pair_correct": (logits.argmax(1) == labels).sum(),
            "pair_count": (labels != UNSCORED).sum(),
        }

    def _pooled_sums(self, hidden: Tensor, inputs: Inputs) -> Sums:
        """Of the copy and contrast tasks, from the hidden states of all positions."""
        sums: Sums = {}
        given = hidden, inputs.input_ids, inputs.document_ids
        if self.copy_head is not None and inputs.copy_labels is not None:
            sums |= self.copy_head(*given, inputs.copy_labels, inputs.match_labels)
        if self.contrast_head is not None and inputs.contrast_labels is not None:
            embeddings = self.stock.get_input_embeddings().weight
            sums |= self.contrast_head(*given, inputs.contrast_labels, inputs.crops, embeddings)
        return sums

    def encode(
        self,
        input_ids: Tensor,
        document_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        scored: Tensor | None = None,
        document_edges: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states: of all sequences, or as one sequence of the `scored` flat positions."""
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if is_causal(self.config):
            inputs["use_cache"] = False
        if document_ids is not None:
            dtype = compute_dtype(self.stock.get_input_embeddings().weight)
            inputs["attention_mask"] = document_masks(
                document_ids, self.config, dtype, self._edges(document_ids, document_edges, dtype)
            )
        # Rotary attention depends only on distances, so its positions need not restart.
        if position_ids is not None and not self.backbone.rotary:
            inputs["position_ids"] = position_ids + self.backbone.first_position(self.config.pad_token_id)
        if token_type_ids is not None and has_segment_embeddings(self.config):
            inputs["token_type_ids"] = token_type_ids
        # These two make the shapes depend on the batch, which does not suit compiled layers.
        eager_paths = () if "compile" in self.fast_paths else self.fast_paths
        if "attention" in eager_paths and self.backbone.rotary and input_ids.is_cpu:
            inputs["token_ids"] = input_ids
        if "last_layer" in eager_paths and scored is not None and len(scored):
            return self.stock.base_model(**inputs, scored=scored)[0]
        hidden = self.stock.base_model(**inputs)[0]
        return hidden if scored is None else pick(hidden, scored)

    def _edges(self, document_ids: Tensor, found: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """None unless flash attention is to run."""
        if "flash" not in self.fast_paths or dtype.itemsize != 2 or self.config._attn_implementation != TUNED:
            return None
        return document_edges(document_ids) if found is None else found

    def _side_heads(self, folder: str | Path) -> dict[Path, nn.Module]:
        heads = self.named_children()
        return {
            Path(folder, f"{name}.safetensors"): head
            for name, head in heads
            if isinstance(head, SideHead | CopyHead | ContrastHead)
        }

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a stock checkpoint, with a file for each head that the stock class lacks."""
        self.stock.save_pretrained(folder)
        for path, head in self._side_heads(folder).items():
            save_file(head.state_dict(), path)

    def load_weights(self, folder: str | Path) -> None:
        """The reverse of `save_pretrained`."""
        saved, report = type(self.stock).from_pretrained(folder, output_loading_info=True)
        if report["missing_keys"]:
            raise RecipeError(
                f"{folder} lacks the weights {sorted(report['missing_keys'])}. Use another checkpoint."
            )
        # A pooler that is only carried along is not part of the stock class, and has not changed.
        self.stock.load_state_dict(self.stock.state_dict() | saved.state_dict())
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
