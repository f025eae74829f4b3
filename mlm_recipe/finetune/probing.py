"""Fits one linear layer to a frozen encoder's vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mlm_recipe.finetune.windows import Window, WindowCutter, at_labels, by_text, padded_inputs

STEPS, BATCH, LEARNING_RATE, DECAY = 1000, 256, 3e-3, 0.1


def vectors(encoder: Any, cutter: WindowCutter, texts: Sequence[tuple[str, ...]]) -> Tensor:
    """One for each word, or for each text the mean of all its positions."""

    def of(windows: list[Window]) -> Tensor:
        inputs = padded_inputs(windows, encoder, cutter.pad_id)
        hidden, mask = encoder(**inputs).last_hidden_state.float(), inputs["attention_mask"][..., None]
        if cutter.is_tagging:
            return at_labels(hidden, windows)
        return torch.cat([(hidden * mask).sum(1), mask.sum(1)], 1)  # with their number

    shown = tqdm(texts, "Encoding", leave=False, disable=None, delay=1)
    lines = [torch.cat(list(own)) for own in by_text(of, map(cutter, shown))]
    if cutter.is_tagging:
        return torch.cat(lines)
    sums = torch.stack([own.sum(0) for own in lines])
    return sums[:, :-1] / sums[:, -1:]


def standardised(train: Tensor, held_out: Tensor) -> list[Tensor]:
    deviation, mean = torch.std_mean(train, dim=0, correction=0)
    return [(side - mean) / (deviation + 1e-6) for side in (train, held_out)]


def pair_features(first: Tensor, second: Tensor, is_ordered: bool) -> Tensor:
    """A frozen encoder has not learned to compare two texts in a sequence, so the features do that."""
    return torch.cat([(first - second).abs(), first * second, *([first, second] if is_ordered else [])], 1)


def fitted_layer(
    features: Tensor, outputs: int, loss: Callable[[Tensor, Tensor], Tensor], seed: int
) -> nn.Linear:
    """With no Trainer and no global generator, so that a run can call it between its own steps."""
    layer = nn.utils.skip_init(nn.Linear, features.shape[1], outputs, device=features.device)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    learning_rate = LEARNING_RATE * min(1.0, (128 / features.shape[1]) ** 0.5)
    optimizer = torch.optim.AdamW(layer.parameters(), learning_rate, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for rows in torch.randint(len(features), (STEPS, BATCH), generator=torch.Generator().manual_seed(seed)):
        loss(layer(features[rows]), rows).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return layer.requires_grad_(False)
