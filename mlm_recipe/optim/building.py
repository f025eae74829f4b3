"""Builds the optimizers that `transformers` lacks."""

import torch
from transformers.pytorch_utils import Conv1D

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.optim.lamb import Lamb
from mlm_recipe.optim.muon import MuonWithAdamW

OWN_OPTIMIZERS = ("muon", "lamb")


def own_optimizer(model: PretrainingModel, recipe: Recipe, precision: str) -> torch.optim.Optimizer:
    assert recipe.learning_rate is not None
    adam = (recipe.learning_rate, (recipe.adam_beta1, recipe.adam_beta2), recipe.adam_epsilon)
    vectors = [parameter for parameter in model.parameters() if parameter.ndim < 2]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    decay = {"weight_decay": recipe.weight_decay}
    if recipe.optim == "lamb":
        return Lamb([{"params": matrices, **decay}, {"params": vectors, "adapt": False}], *adam)

    # Muon suits maps between hidden states. Embeddings and classifiers have one row per class.
    decoder = model.networks[-1].stock.get_output_embeddings()
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hidden = {linear.weight for linear in linears if linear is not decoder and linear.out_features > 2}
    transposed = {module.weight for module in model.modules() if isinstance(module, Conv1D)}  # GPT-2's
    hidden |= transposed
    groups = [
        {"params": [matrix for matrix in matrices if matrix not in hidden], **decay},
        {"params": vectors},
        {
            "params": [matrix for matrix in matrices if matrix in hidden],
            "muon": True,
            "transposed": bool(transposed),
            "lr": recipe.muon_learning_rate,
            **decay,
        },
    ]
    return MuonWithAdamW(groups, *adam, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
