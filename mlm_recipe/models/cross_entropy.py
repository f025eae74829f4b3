"""The vocabulary projection and its cross-entropy in one step, which never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Logits held at once: on a CPU, what stays in the cache; elsewhere, enough to keep the device busy.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**21, 2**27
FEWEST_ROWS = 256  # each chunk passes over the whole weight gradient, so chunks cannot be tiny


class Sampling(NamedTuple):
    draws: Tensor  # in [0, 1], one for each label
    is_allowed: Tensor  # for each token


class Scores(NamedTuple):
    """Only `loss_sum` has a gradient. The rest have one value for each label."""

    loss_sum: Tensor
    losses: Tensor
    is_correct: Tensor  # the label alone scores highest
    samples: Tensor  # empty without `Sampling`


def compute_dtype(like: Tensor) -> torch.dtype:
    """The type in which matrix products with `like` run."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, sampling: Sampling | None = None
) -> Scores:
    """The cross-entropy of the logits `hidden @ weight.T + bias`."""
    dtype = compute_dtype(weight)
    if bias is None:
        bias = weight.new_zeros(len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        learn = torch.is_grad_enabled()
        return Scores(*_LinearCrossEntropy.apply(hidden, weight, bias, labels, sampling, dtype, learn))


def _sample(probabilities: Tensor, draws: Tensor, is_allowed: Tensor) -> Tensor:
    """The token at which the running sum of the probabilities passes the draw."""
    running = (probabilities * is_allowed).cumsum_(1)
    levels = (draws[:, None] * running[:, -1:]).clamp(min=torch.finfo(running.dtype).tiny)
    return torch.searchsorted(running, levels)[:, 0].clamp(max=len(is_allowed) - 1)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so the backward pass only scales."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        labels: Tensor,
        sampling: Sampling | None,
        dtype: torch.dtype,
        learn: bool,
    ) -> tuple[Tensor, ...]:
        exact = torch.promote_types(weight.dtype, torch.float32)
        rows = max(FEWEST_ROWS, (CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS) // len(weight))
        matrix, offset = weight.to(dtype), bias.to(dtype)
        losses, is_correct = torch.empty_like(labels, dtype=exact), torch.empty_like(labels, dtype=torch.bool)
        samples = labels.new_empty(len(labels) if sampling else 0)
        if learn:
            hidden_grad = torch.empty_like(hidden)
            weight_grad, bias_grad = (
                torch.zeros_like(weight, dtype=exact),
                torch.zeros_like(bias, dtype=exact),
            )
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs, label = hidden[chunk].to(dtype), labels[chunk, None]
            logits = torch.addmm(offset, inputs, matrix.T).to(exact)
            own = logits.gather(1, label)
            rival = logits.scatter_(1, label, -torch.inf).amax(1, keepdim=True)  # far quicker than argmax
            is_correct[chunk] = (own > rival)[:, 0]
            probabilities = torch.softmax(logits.scatter_(1, label, own), 1, out=logits)
            # Measured from the likeliest token, since the label's own probability can underflow.
            losses[chunk] = (torch.maximum(own, rival) - own)[:, 0] - probabilities.amax(1).log()
            if sampling:
                samples[chunk] = _sample(probabilities, sampling.draws[chunk], sampling.is_allowed)
            if learn:
                errors = probabilities.scatter_(1, label, probabilities.gather(1, label) - 1)
                bias_grad += errors.sum(0)
                errors = errors.to(dtype)
                hidden_grad[chunk] = errors @ matrix
                if dtype == exact:
                    weight_grad.addmm_(errors.T, inputs)
                else:
                    weight_grad += errors.T @ inputs
        if learn:
            ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(losses, is_correct, samples)
        return losses.sum(), losses, is_correct, samples

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * output_grads[0] for grad in ctx.saved_tensors), None, None, None, None
