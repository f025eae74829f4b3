"""Dropout that is quick on a CPU, where PyTorch draws its random numbers one at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 2**16  # the probability is rounded to a multiple of 1 / LEVELS


def dropout(values: Tensor, probability: float) -> Tensor:
    dropped = round(probability * LEVELS)
    if not values.is_cpu or not 0 < dropped < LEVELS or torch.compiler.is_compiling():
        return nn.functional.dropout(values, probability)
    # Seeded from torch, so that checkpoints and recomputed activations restore these draws too.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(values.numel() // 4 + 1)
    keep = torch.from_numpy(bits.view(np.uint16)[: values.numel()] >= dropped).view(values.shape)
    return _Keep.apply(values, keep.view(torch.uint8), LEVELS / (LEVELS - dropped))


class _Keep(torch.autograd.Function):
    """Holds one byte for each value until the backward pass, where a plain product would hold four."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, None, None]:
        [grad], [keep] = output_grads, ctx.saved_tensors
        return keep.to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training and self.p else values


def use_quick_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p).train(child.training))
