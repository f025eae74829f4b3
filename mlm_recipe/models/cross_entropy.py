"""The vocabulary projection and its cross-entropy in one step, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

# Logits held at once: on a CPU, what stays in the cache; elsewhere, enough to keep the device busy.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**21, 2**27
FEWEST_ROWS = 256  # each chunk passes over the whole weight gradient, so chunks cannot be tiny


def compute_dtype(like: Tensor) -> torch.dtype:
    """The type in which matrix products with `like` run."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of `hidden @ weight.T + bias`, and how many labels alone score highest."""
    dtype = compute_dtype(weight)
    if bias is None:
        bias = weight.new_zeros(len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, labels, dtype, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so the backward pass only scales."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        dtype: torch.dtype,
        learn: bool,
    ) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(weight.dtype, torch.float32)
        rows = max(FEWEST_ROWS, (CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS) // len(weight))
        matrix, offset = weight.to(dtype), bias.to(dtype)
        loss, correct = hidden.new_zeros((), dtype=exact), labels.new_zeros(())
        if learn:
            hidden_grad = torch.empty_like(hidden)
            weight_grad, bias_grad = (
                torch.zeros_like(weight, dtype=exact),
                torch.zeros_like(bias, dtype=exact),
            )
        for start in range(0, len(hidden), rows):
            inputs, label = hidden[start : start + rows].to(dtype), labels[start : start + rows, None]
            logits = torch.addmm(offset, inputs, matrix.T).to(exact)
            own = logits.gather(1, label)
            rival = logits.scatter_(1, label, -torch.inf).amax(1, keepdim=True)  # far quicker than argmax
            correct += (own > rival).sum()
            chances = torch.softmax(logits.scatter_(1, label, own), 1, out=logits)
            # Measured from the likeliest token, since the label's own chance can underflow.
            loss += (torch.maximum(own, rival) - own - chances.amax(1, keepdim=True).log()).sum()
            if learn:
                errors = chances.scatter_(1, label, chances.gather(1, label) - 1)
                bias_grad += errors.sum(0)
                errors = errors.to(dtype)
                hidden_grad[start : start + rows] = errors @ matrix
                if dtype == exact:
                    weight_grad.addmm_(errors.T, inputs)
                else:
                    weight_grad += errors.T @ inputs
        if learn:
            ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * output_grads[0] for grad in ctx.saved_tensors), None, None, None
