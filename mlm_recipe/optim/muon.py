"""Muon (Jordan et al. 2024) for the hidden matrices and AdamW for the rest, as one optimizer.

`torch.optim.Muon` always orthogonalises in bfloat16, which is some fifty times slower than float32
on a CPU that lacks it, and takes one matrix at a time.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTUM = 0.9
# Three odd quintics, each the minimax fit to 1 over the range that the one before leaves. In turn they
# send every singular value above 1/100 of the matrix's norm to between 0.72 and 1.28.
NEWTON_SCHULZ = [(8.0172, -22.941, 16.6113), (3.6119, -2.6521, 0.5123), (2.661, -1.9451, 0.4357)]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Moves the singular values of each matrix in a stack to about 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in NEWTON_SCHULZ:
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide


class MuonWithAdamW(torch.optim.Optimizer):
    """Groups with `muon=True` hold matrices, (out, in) unless `transposed`, orthogonalised in `dtype`."""

    def __init__(
        self, groups: Any, lr: float, betas: tuple[float, float], eps: float, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "muon": False})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(parameters, group)

    def _state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(() if name == "count" else parameter.shape)
        return [self.state[parameter][name] for parameter in parameters]

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for (rows, columns), alike in by_shape.items():
            grads, momenta = [parameter.grad for parameter in alike], self._state(alike, "momentum")
            torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
            ahead = torch.stack(torch._foreach_lerp(grads, momenta, MOMENTUM))  # Nesterov
            updates = orthogonalise(ahead.to(self.dtype)).to(ahead.dtype)
            widening = columns / rows if group.get("transposed") else rows / columns
            torch._foreach_add_(alike, list(updates), alpha=-group["lr"] * max(1, widening) ** 0.5)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._state(parameters, "exp_avg"),
            self._state(parameters, "exp_avg_sq"),
            [],
            self._state(parameters, "count"),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
