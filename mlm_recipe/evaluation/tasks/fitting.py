"""Runs the steps of fine-tuning with the stock `Trainer`."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback

from mlm_recipe.training.arguments import quiet_arguments
from mlm_recipe.training.hooks import use_one_gpu


class StepLoss(nn.Module):
    """Batches are formed beforehand, of like lengths, so a step's input is only its number."""

    def __init__(self, modules: list[nn.Module], loss: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss = nn.ModuleList(modules), loss

    def forward(self, step: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(int(step))}


class Advance(TrainerCallback):
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update(args.world_size)


def fit(
    modules: list[nn.Module],
    loss: Callable[[int], Tensor],
    steps: int,
    optimizer: Any,
    device: str,
    **options: Any,
) -> None:
    """The learning rate falls in a line after any `warmup_steps`. `loss` brings its own precision."""
    options |= {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "train_sampling_strategy": "sequential",
    }
    options |= {"seed": torch.initial_seed(), "disable_tqdm": True, "dataloader_pin_memory": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        tqdm(total=steps, desc="Fine-tuning", leave=False, disable=None, delay=1) as bar,
    ):
        use_one_gpu(args := quiet_arguments(folder, device, "fp32", **options))
        numbers, callbacks = [{"step": step} for step in range(steps)], [Advance(bar)]
        trainer = Trainer(
            StepLoss(modules, loss), args, None, numbers, callbacks=callbacks, optimizers=(optimizer, None)
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
