"""The vocabulary projection and its cross-entropy in one step, which never holds all the logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from mlm_recipe.models.kernels.layers import compiled, mark_varying

# Logits held at once: on a CPU, what stays in the cache; elsewhere, enough to keep the device busy.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**21, 2**28
FEWEST_ROWS = 256  # each chunk passes over the whole weight gradient, so chunks cannot be tiny
# A GPU's fast products need aligned sizes, and a CPU builds a kernel for each new size that it meets.
VOCABULARY_MULTIPLE, NEVER = 64, -3e4

# From a chunk's logits and labels: the losses, which are correct, and the gradient of their sum.
ChunkScorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Sampling(NamedTuple):
    draws: Tensor  # in [0, 1], one for each label
    is_allowed: Tensor  # for each token


class Scores(NamedTuple):
    """Only `loss_sum` has a gradient. The rest have one value for each label."""

    loss_sum: Tensor
    losses: Tensor
    is_correct: Tensor  # the label alone scores highest
    samples: Tensor  # empty without `Sampling`

    def sums(self, name: str) -> dict[str, Any]:
        parts = {"loss_sum": self.loss_sum, "correct": self.is_correct.sum(), "count": len(self.losses)}
        return {f"{name}_{part}": value for part, value in parts.items()}


def compute_dtype(like: Tensor) -> torch.dtype:
    """The type in which matrix products with `like` run."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def plain_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, sampling: Sampling | None = None
) -> Scores:
    """What `linear_cross_entropy` computes, in PyTorch's own words."""
    logits = linear(hidden[: len(labels)], weight, bias).float()
    losses = cross_entropy(logits, labels, reduction="none")
    samples = _sample(logits.detach().softmax(1), *sampling) if sampling else labels[:0]
    return Scores(losses.sum(), losses.detach(), logits.argmax(1) == labels, samples)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    sampling: Sampling | None = None,
    fused: ChunkScorer | None = None,
) -> Scores:
    """The cross-entropy of the logits `hidden @ weight.T + bias`. Rows beyond the labels are padding."""
    dtype = compute_dtype(weight)
    if bias is None:
        bias = weight.new_zeros(len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        learn = torch.is_grad_enabled()
        fused = fused if learn and sampling is None else None
        return Scores(*_LinearCrossEntropy.apply(hidden, weight, bias, labels, sampling, dtype, learn, fused))


def compiled_scorer(**compiling: Any) -> ChunkScorer:
    """Reads the logits twice and writes their gradient once, with no copy in fp32."""
    fused = compiled(_score_functionally, compiling)

    def score(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        label = label.clone()  # a view's place in its base would be one more thing to compile for
        mark_varying((logits, label))
        return fused(logits, label)

    return score


def _score_functionally(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    exact = logits.float()
    is_own = torch.arange(logits.shape[1], device=logits.device) == label
    own, total = exact.gather(1, label), exact.logsumexp(1, keepdim=True)
    rival = exact.masked_fill(is_own, -torch.inf).amax(1, keepdim=True)
    errors = (exact - total).exp() - is_own.float()
    return (total - own)[:, 0], (own > rival)[:, 0], errors.to(logits.dtype)


def _score_in_place(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The losses and which are correct. The logits become probabilities."""
    own = logits.gather(1, label)
    rival = logits.scatter_(1, label, -torch.inf).amax(1, keepdim=True)  # far quicker than argmax
    torch.softmax(logits.scatter_(1, label, own), 1, out=logits)
    # Measured from the likeliest token, since the label's own probability can underflow.
    return (torch.maximum(own, rival) - own)[:, 0] - logits.amax(1).log(), (own > rival)[:, 0]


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
        fused: ChunkScorer | None,
    ) -> tuple[Tensor, ...]:
        exact, size = torch.promote_types(weight.dtype, torch.float32), len(weight)
        rows = max(FEWEST_ROWS, (CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS) // size // 64 * 64)
        matrix, offset = weight.to(dtype), bias.to(dtype)
        # Padding copies the matrix, which would cost more than scoring a few targets on a CPU.
        if (missing := -size % VOCABULARY_MULTIPLE) and (learn or not hidden.is_cpu):
            matrix, offset = pad(matrix, (0, 0, 0, missing)), pad(offset, (0, missing), value=NEVER)
        losses, is_correct = torch.empty_like(labels, dtype=exact), torch.empty_like(labels, dtype=torch.bool)
        samples = labels.new_empty(len(labels) if sampling else 0)
        if learn:
            hidden_grad = torch.zeros_like(hidden)
            weight_grad, bias_grad = (torch.zeros_like(each, dtype=exact) for each in (matrix, offset))
        for start in range(0, len(labels), rows):
            chunk = slice(start, start + rows)
            inputs, real = hidden[chunk].to(dtype), len(labels[chunk])
            label = pad(labels[chunk], (0, len(inputs) - real))[:, None]
            logits = torch.addmm(offset, inputs, matrix.T)
            if fused:
                own_losses, are_correct, errors = fused(logits, label)
            else:
                own_losses, are_correct = _score_in_place(errors := logits.to(exact), label)
                if sampling:
                    samples[chunk] = _sample(errors[:real, :size], sampling.draws[chunk], sampling.is_allowed)
                errors.scatter_(1, label, errors.gather(1, label) - 1)
            losses[chunk], is_correct[chunk] = own_losses[:real], are_correct[:real]
            if learn:
                errors[real:].zero_()
                bias_grad += errors.sum(0, dtype=exact)
                errors = errors.to(dtype)
                hidden_grad[chunk] = errors @ matrix
                if dtype == exact:
                    weight_grad.addmm_(errors.T, inputs)
                else:
                    weight_grad += errors.T @ inputs
        if learn:
            ctx.save_for_backward(hidden_grad, weight_grad[:size], bias_grad[:size])
        ctx.mark_non_differentiable(losses, is_correct, samples)
        return losses.sum(), losses, is_correct, samples

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad * output_grads[0] for grad in ctx.saved_tensors), None, None, None, None, None
