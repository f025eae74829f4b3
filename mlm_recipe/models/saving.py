"""Saves a stock model with a tokenizer that fits it, and readies a final one for fine-tuning."""

import contextlib
import copy
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlm_recipe.corpus.tokenization.casing import reads_in_lower_case
from mlm_recipe.messages import log
from mlm_recipe.models.backbones import has_segment_embeddings, longest_sequence, shape_of
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.models.pooling import new_pooling_files
from mlm_recipe.models.portability import restate
from mlm_recipe.models.resize import scale_head

DROPOUT, EMBEDDING_SIZE, MATRIX_SIZE = 0.1, 0.045, 0.02  # about those of the published BERTs
BASE_WIDTH, WIDEST_SMALL = 128, 384
NEGLIGIBLE_EPSILON = 1e-10  # a norm with a larger one would notice that its input has shrunk


@torch.no_grad()
def ready_for_finetuning(model: PretrainingModel) -> None:
    has_layers = model.objective.fills_masks and model.backbone.rotary and model.recipe.ready_layers
    scale = _size_scale(model.config) if has_layers else 1
    if model.objective.fills_masks and not model.backbone.is_general:
        _shrink_embeddings(model, scale * EMBEDDING_SIZE)
    if has_layers:
        _shrink_matrices(model.stock.base_model, scale * MATRIX_SIZE)
    # Fresh text needs no dropout, but a few thousand labelled examples are soon learned by heart.
    for name in (*model.backbone.dropout_fields, "classifier_dropout", *["embedding_dropout"] * has_layers):
        if getattr(model.config, name, None) == 0:
            setattr(model.config, name, DROPOUT)


def _size_scale(config: Any) -> float:
    """A wider model is fine-tuned at a lower rate. One that is still small has as much to learn then."""
    is_small = config.hidden_size <= WIDEST_SMALL and config.norm_eps <= NEGLIGIBLE_EPSILON
    return float(min(1, BASE_WIDTH / config.hidden_size) ** 1.25) if is_small else 1.0


def _excess(size: torch.Tensor, wanted: float) -> int:
    """By how much to divide: a power of two, which rounds nothing."""
    return int(2 ** round(math.log2(size / wanted))) if wanted * 2**0.5 < size < math.inf else 1


def _shrink_embeddings(model: PretrainingModel, wanted: float) -> None:
    """Fine-tuning takes steps of a fixed size, which move small embeddings further.

    A norm follows the embeddings, so the body does not notice. A tied head's own norm makes up for the rest,
    unless task models take that norm over, where it would inflate their logits. Such a model keeps its
    embeddings as they are, or with `untie_head` gives its head a copy of them.
    """
    stock, body = model.stock, set(model.stock.base_model.modules())
    words, decoder = stock.get_input_embeddings().weight, stock.get_output_embeddings()
    if (factor := _excess(words.std(), wanted)) == 1:
        return
    if model.backbone.tasks_reuse_head and decoder.weight is words:
        if not model.recipe.untie_head:
            return
        decoder.weight, stock.config.tie_word_embeddings = nn.Parameter(decoder.weight.clone()), False
        log.info(
            f"The saved model has {stock.num_parameters():,} parameters, since its masked-LM head now has "
            "its own copy of the embeddings. A model that is fine-tuned from it leaves that copy out."
        )
    for table in (module for module in body if isinstance(module, nn.Embedding)):
        table.weight /= factor
    if decoder.weight is words:
        scale_head(stock, factor)


def _shrink_matrices(body: Any, wanted: float) -> None:
    """Muon leaves them large, so that fine-tuning's steps would hardly move them. For a ModernBERT.

    A norm's gain makes up for the matrix that reads it. Those that write to the residual stream shrink
    together with that stream, which the next norm undoes.
    """
    size = torch.stack([layer.mlp.Wi.weight.std() for layer in body.layers]).mean()
    if (factor := _excess(size, wanted)) == 1:
        return
    for layer in body.layers:
        for norm, reader in ((layer.attn_norm, layer.attn.Wqkv), (layer.mlp_norm, layer.mlp.Wi)):
            if isinstance(norm, nn.LayerNorm):
                _scale([reader.weight], 1 / factor)
                _scale(norm.parameters(), factor)
    if body.config.norm_eps <= NEGLIGIBLE_EPSILON:
        writers = [body.embeddings.norm, *(x.Wo for layer in body.layers for x in (layer.attn, layer.mlp))]
        _scale([weight for writer in writers for weight in writer.parameters()], 1 / factor)
        _scale([body.layers[0].attn.Wqkv.weight], factor)  # which reads the stream with no norm


def _scale(weights: Iterable[torch.Tensor], factor: float) -> None:
    for weight in weights:
        weight.mul_(factor)


def export(model: PretrainingModel, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for place, network in model.networks_in(folder).items():
        finish_stock_folder(place, network.config, tokenizer)
    # A pair task trains the first position to stand for the text.
    width, longest = shape_of(model.config).width, longest_sequence(model.config, tokenizer)
    files = model.pooling_files or new_pooling_files(
        width, longest, takes_first=model.recipe.forms_pairs, lowers_case=reads_in_lower_case(tokenizer)
    )
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def finish_stock_folder(folder: Path, config: Any, tokenizer: Any) -> None:
    """For a folder that holds a model's weights and config."""
    fitted = copy.deepcopy(tokenizer)
    fitted.model_max_length = longest_sequence(config, tokenizer)
    segments = ["token_type_ids"] if has_segment_embeddings(config) else []
    names = ["input_ids", *segments, "attention_mask"]
    fitted.model_input_names = fitted.init_kwargs["model_input_names"] = names
    fitted.save_pretrained(folder)
    restate(folder)
    for weights in folder.glob("*.safetensors"):  # which are written for their owner alone
        with contextlib.suppress(OSError):  # some mounted disks have no modes
            shutil.copymode(folder / "config.json", weights)
