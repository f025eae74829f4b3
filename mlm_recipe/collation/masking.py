"""Chooses the targets of a batch and corrupts them."""

from dataclasses import dataclass

import numpy as np

from mlm_recipe.collation.randomness import Purpose, below, hashed, lots, uniform

UNSCORED = -100


@dataclass(frozen=True)
class MaskingRates:
    targets: float  # of the real tokens
    mask: float  # of the targets
    random: float  # of the targets


def choose_targets(is_real: np.ndarray, keys: np.ndarray, rate: float) -> np.ndarray:
    """Flat positions of `rate` of each row's real tokens: rounded at random, and at least one."""
    real = is_real.sum(axis=1, dtype=np.int32)
    wanted = (real * rate + uniform(Purpose.TARGET_COUNT, keys)).astype(np.int64).clip(1, real.clip(1))
    drawn = lots(hashed(Purpose.TARGET_CHOICE, keys), is_real.shape[1])
    np.putmask(drawn, ~is_real, np.iinfo(np.uint32).max)
    last_drawn = np.sort(drawn, axis=1)[np.arange(len(drawn)), wanted - 1]
    return np.flatnonzero((drawn <= last_drawn[:, None]) & is_real)


def corrupt(
    input_ids: np.ndarray,
    targets: np.ndarray,
    keys: np.ndarray,
    rates: MaskingRates,
    mask_id: int,
    replacements: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The model's input, and labels that hold the original token at each target."""
    corrupted, labels = input_ids.flatten(), np.full(input_ids.size, UNSCORED)
    labels[targets] = corrupted[targets]
    row = targets // input_ids.shape[1]
    column = targets - row * input_ids.shape[1]
    fate = uniform(hashed(Purpose.CORRUPTION, keys)[row], column)
    corrupted[targets[fate < rates.mask]] = mask_id
    swap = np.flatnonzero((fate >= rates.mask) & (fate < rates.mask + rates.random))
    corrupted[targets[swap]] = replacements[
        below(len(replacements), hashed(Purpose.REPLACEMENT, keys)[row[swap]], column[swap])
    ]
    return corrupted.reshape(input_ids.shape), labels.reshape(input_ids.shape)
