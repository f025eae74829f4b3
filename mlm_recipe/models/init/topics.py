"""A vector for each token from the passages that it occurs in: latent semantic analysis."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

PASSAGE, ROUNDS = 256, 2


def topic_vectors(blocks: Iterable[np.ndarray], vocab_size: int, width: int) -> Tensor:
    """Of length 1, or 0 for a token that does not occur."""
    table = _weighted_counts(blocks, vocab_size)
    by_passage, by_token = _as_tensor(table), _as_tensor(table.T.tocsr())
    basis = torch.randn(vocab_size, min(width + 1, *table.shape))
    for _ in range(ROUNDS):  # power iteration, after which the columns are near the main components
        basis = torch.linalg.qr(by_token @ (by_passage @ basis)).Q
    projected = by_passage @ basis
    components = basis @ torch.linalg.eigh(projected.T @ projected).eigenvectors
    # The strongest, which comes last, tells only how common a token is.
    vectors = normalize(components[:, :-1]) * torch.from_numpy(table.sum(0) > 0)[:, None]
    return vectors @ torch.linalg.qr(torch.randn(width, width)).Q[: vectors.shape[1]]


def _weighted_counts(blocks: Iterable[np.ndarray], vocab_size: int) -> sparse.csr_array:
    """TF-IDF, with a line of length 1 for each passage."""
    ids = np.concatenate([block.astype(np.int32) for block in blocks])
    starts = np.append(np.arange(0, len(ids), PASSAGE), len(ids)).astype(np.int32)
    table = sparse.csr_array((np.ones(len(ids), np.float32), ids, starts), (len(starts) - 1, vocab_size))
    table.sum_duplicates()
    rarity = 1 + np.log(
        len(starts) / (1 + np.bincount(table.indices, minlength=vocab_size)), dtype=np.float32
    )
    table.data = (1 + np.log(table.data)) * rarity[table.indices]
    table.data /= np.repeat(np.sqrt(np.add.reduceat(table.data**2, table.indptr[:-1])), np.diff(table.indptr))
    return table


def _as_tensor(table: sparse.csr_array) -> Tensor:
    """For PyTorch's products, which use all cores."""
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        starts, columns, values = map(torch.from_numpy, (table.indptr, table.indices, table.data))
        return torch.sparse_csr_tensor(starts, columns, values, size=table.shape)
