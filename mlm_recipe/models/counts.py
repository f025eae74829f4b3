"""Starts the embeddings and the output bias from what counting the training text can tell.

Counting reads millions of tokens a second, so rare words begin near their like, long before
gradient descent would have met them.
"""

import numpy as np
import torch
from torch import Tensor

from mlm_recipe.models.pretraining import PretrainingModel

MOST_TOKENS, BLOCK = 20_000_000, 10_000
MOST_CONTEXTS, MOST_CELLS = 2048, 2**25
EMBEDDING_SCALE = 0.2  # at width 128
TRUSTED_COUNT = 3  # a token seen this often is half counts and half noise


@torch.no_grad()
def start_from_counts(model: PretrainingModel, ids: np.ndarray, token_counts: np.ndarray) -> None:
    embeddings, decoder = model.stock.get_input_embeddings().weight, model.stock.get_output_embeddings()
    size, width = embeddings.shape
    if decoder.bias is not None:
        counts = np.pad(token_counts, (0, size - len(token_counts))) + 1
        decoder.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))

    sample = _spread_sample(ids)
    seen = np.bincount(sample, minlength=size)
    vectors = _compress(_context_profiles(sample, seen), width) * EMBEDDING_SCALE * 128**0.5
    trust = torch.from_numpy(seen / (seen + TRUSTED_COUNT)).float()[:, None]
    embeddings.lerp_(vectors, trust)
    decoder.weight.copy_(embeddings)  # for an untied head


def _spread_sample(ids: np.ndarray) -> np.ndarray:
    if len(ids) <= MOST_TOKENS:
        return ids.astype(np.int32)
    starts = np.linspace(0, len(ids) - BLOCK, MOST_TOKENS // BLOCK).astype(np.int64)
    return np.concatenate([ids[start : start + BLOCK] for start in starts]).astype(np.int32)


def _context_profiles(sample: np.ndarray, seen: np.ndarray) -> Tensor:
    """For each token, how much more often than by chance each common token stands left and right of it."""
    size = len(seen)
    common = np.argsort(-seen, kind="stable")[
        : min(MOST_CONTEXTS, MOST_CELLS // size, np.count_nonzero(seen))
    ]
    column = np.full(size, len(common), dtype=np.int32)  # all other tokens share one that is dropped
    column[common] = np.arange(len(common))
    rows, columns = sample * np.int32(len(common) + 1), column[sample]
    frequency = torch.from_numpy(seen + 1).float()
    by_chance = torch.outer(frequency, frequency[common] / len(sample))
    sides = []
    for cells in (rows[1:] + columns[:-1], rows[:-1] + columns[1:]):
        together = np.bincount(cells, minlength=size * (len(common) + 1)).reshape(size, -1)[:, :-1]
        sides.append(torch.from_numpy(together).float().div_(by_chance).log1p_())
    return torch.cat(sides, dim=1)


def _compress(profiles: Tensor, width: int) -> Tensor:
    """Unit vectors from the profiles' main components, turned so that no dimension is special."""
    profiles = torch.nn.functional.normalize(profiles, out=profiles)
    profiles -= profiles.mean(0)
    rank = min(width, *profiles.shape)
    directions, strengths, _ = torch.svd_lowrank(profiles, q=min(rank + 8, *profiles.shape), niter=2)
    vectors = torch.nn.functional.normalize(directions[:, :rank] * strengths[:rank].sqrt())
    return vectors @ torch.linalg.qr(torch.randn(width, width)).Q[:rank]
