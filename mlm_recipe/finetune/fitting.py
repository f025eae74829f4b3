"""Runs the steps of fine-tuning with the stock `Trainer`."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback

from mlm_recipe.training.arguments import quiet_arguments
from mlm_recipe.training.compatibility import use_one_gpu
from mlm_recipe.training.distributed import is_main_process

WARM_UP_SHARE = 0.1


class StepLoss(nn.Module):
    """Batches are formed beforehand, of like lengths, so a step's input is only its number."""

    def __init__(self, model: nn.Module, loss: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss = model, loss

    def forward(self, step: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(int(step))}


class Advance(TrainerCallback):
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update(args.world_size)


def fit(model: nn.Module, loss: Callable[[int], Tensor], steps: int, optimizer: Any, device: str) -> None:
    """`loss` brings its own precision. Under a launcher, the processes take the batches in turn."""
    options = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "warmup_steps": WARM_UP_SHARE,
        "seed": torch.initial_seed(),
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": True,
    }
    is_hidden = None if is_main_process() else True
    with (
        tempfile.TemporaryDirectory() as folder,
        tqdm(total=steps, desc="Fine-tuning", leave=False, disable=is_hidden, delay=1) as bar,
    ):
        use_one_gpu(args := quiet_arguments(folder, device, "fp32", **options))
        numbers, callbacks = [{"step": step} for step in range(steps)], [Advance(bar)]
        trainer = Trainer(
            StepLoss(model, loss), args, None, numbers, callbacks=callbacks, optimizers=(optimizer, None)
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
