"""LAMB (You et al. 2020), the optimizer of ALBERT."""

from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """Adam, with each tensor's step scaled to that tensor's own norm.

    Groups with `adapt=False` take plain Adam steps. That is meant for biases and norms, whose size
    says nothing about how far they should move.
    """

    def __init__(self, groups: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "adapt": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
                state["step"] += 1
                mean = state["mean"].lerp_(parameter.grad, 1 - beta1) / (1 - beta1 ** state["step"])
                square = state["square"].lerp_(parameter.grad.square(), 1 - beta2)
                square = square / (1 - beta2 ** state["step"])
                update = mean.div_(square.sqrt_().add_(group["eps"]))
                update.add_(parameter, alpha=group["weight_decay"])
                if group["adapt"]:
                    own, proposed = parameter.norm(), update.norm()
                    update *= torch.where((own > 0) & (proposed > 0), own / proposed, 1.0)
                parameter.sub_(update, alpha=group["lr"])
