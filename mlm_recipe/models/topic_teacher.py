"""What an embedding model's vectors should become: its first ones, plus the text's place among the topics
of the user's corpus. The topics come from latent semantic analysis of TF-IDF weights."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from mlm_recipe.collation.masking import Batch
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.models.embedder import ROLES, Embedder
from mlm_recipe.models.network import Network

PASSAGES, PASSAGE_TOKENS, MOST_TOPICS = 20_000, 256, 384
ALIGNED_PASSAGES, ALIGNED_TOKENS = 1000, 128
TOPIC_WEIGHT = 0.55  # beside the spread of the first vectors, which is far smaller in some models


def topic_table(passages: list[list[int]], vocab_size: int, topics: int) -> Tensor:
    """A row for each token. Summed over a text, they give its place."""
    ids, owners = np.concatenate(passages), np.repeat(np.arange(len(passages)), [*map(len, passages)])
    seen, columns = np.unique(ids, return_inverse=True)
    weights = sparse.csr_array((np.ones(len(ids), np.float32), (owners, columns)))
    rarity = np.log((len(passages) + 1) / (np.bincount(weights.indices) + 0.5)).astype(np.float32)
    weights.data = (1 + np.log(weights.data)) * rarity[weights.indices]
    weights.data /= np.repeat(np.sqrt(weights.power(2).sum(1)), np.diff(weights.indptr))
    # Subspace iteration. Any basis of the leading topics will do, since it is rotated afterwards.
    basis = np.random.default_rng(0).standard_normal((len(passages), min(topics, *weights.shape)), np.float32)
    for matrix in (weights.T, weights) * 3 + (weights.T,):
        basis = torch.linalg.qr(torch.from_numpy(matrix @ basis)).Q.numpy()
    table = torch.zeros(vocab_size, basis.shape[1])
    table[seen.astype(np.int64)] = torch.from_numpy(basis * rarity[:, None])
    return table


def places(table: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """Of unit length. A token that occurs n times counts 1 + log n."""
    times = ((ids[:, :, None] == ids[:, None]) & mask[:, None]).sum(2).clamp(min=1)
    return normalize(
        embedding_bag(ids, table, per_sample_weights=mask * (1 + times.log()) / times, mode="sum")
    )


class TopicTeacher:
    """It is no part of the model, so it is neither saved nor sharded. A resumed run builds it again."""

    @torch.no_grad()
    def __init__(self, embedder: Embedder, corpus: Corpus) -> None:
        passages = corpus.passages("train", PASSAGES, PASSAGE_TOKENS)
        aligned = [each[:ALIGNED_TOKENS] for each in passages[:: -(-len(passages) // ALIGNED_PASSAGES)]]
        first = normalize(embedder.embed([*map(corpus.tokenizer.decode, aligned)], "document"))
        self.pooler = embedder.pooler_on(embedder.encoder.device)
        self.unpooled = {role: len(embedder.unpooled_ids(role)) for role in ROLES}
        self.network = Network(embedder.encoder, has_few_targets=False).eval()
        with torch.autocast("cpu", enabled=False):
            table = topic_table(
                passages, embedder.encoder.config.vocab_size, min(MOST_TOPICS, first.shape[1])
            )
            ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, aligned)], True, -1)
            # The rotation that brings the topics nearest to the first vectors leaves the least to learn.
            left, _, right = torch.linalg.svd(places(table, ids.clamp(min=0), ids >= 0).T @ first, False)
            self.table = (table @ left @ right).to(embedder.encoder.device)
        self.weight = TOPIC_WEIGHT * float(first.var(0, correction=0).sum().sqrt())

    def vectors(self, network: Network, batch: Batch, crops: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        """Of unit length. For each role, `crops` has the flat positions of its crops, and their mask."""
        is_packed, found = not network.backbone.is_general, []
        hidden = network.encode(**batch).flatten(0, 1) if is_packed else None
        for role, (at, mask) in crops.items():
            if hidden is None:
                own = network.stock(input_ids=batch["input_ids"].flatten()[at], attention_mask=mask.long())[0]
            else:
                own = hidden.index_select(0, at.flatten()).unflatten(0, at.shape)
            is_pooled = torch.arange(at.shape[1], device=at.device) >= self.unpooled[role]
            found.append(self.pooler(own, mask & is_pooled, role))
        return normalize(torch.cat(found))

    @torch.no_grad()
    def targets(self, batch: Batch, crops: dict[str, tuple[Tensor, Tensor]]) -> Tensor:
        first, ids = self.vectors(self.network, batch, crops), batch["input_ids"].flatten()
        is_text = batch["is_text"].flatten()
        with torch.autocast(ids.device.type, enabled=False):
            topics = [places(self.table, ids[at], mask & is_text[at]) for at, mask in crops.values()]
            return normalize(first + self.weight * torch.cat(topics))
