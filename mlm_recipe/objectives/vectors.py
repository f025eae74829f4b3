"""Trains an embedding model's own vectors on a corpus, with no labels and no new head.

Each crop's vector is drawn to a `TopicTeacher`'s. That target is fixed and holds the model's first vector,
so more training cannot carry the model further away, and no crop depends on the rest of its batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, uniform
from mlm_recipe.collation.template import Template
from mlm_recipe.evidence import FEWEST_EXAMPLES, Interval
from mlm_recipe.messages import RecipeError
from mlm_recipe.objectives.base import Arrays, Loss, MainObjective, Sums

QUERY_SHARE, SHORTEST_QUERY, LONGEST_QUERY = 0.5, 8, 32  # of the sequences; tokens of text
TOKENIZER_KEYS = ("tokenizer_name", "tokenizer_type", "vocab_size")
WORD_KEYS = ("new_words", "new_words_file", "mined_words")


class Vectors(MainObjective):
    losses = (
        Loss(
            "vectors",
            "vector",
            shares=(),
            unit="as a cosine distance",
            description="Vectors: moving each crop's vector towards its topics",
        ),
    )
    description = "fitting its vectors to the topics of a corpus"
    default_model_type, preview_note = "bert", "Each crop has one target, its vector, marked at its start."
    names_tokens, reads_all_positions, runs_any_model = False, True, True
    defaults: Mapping[str, Any] = {
        "mined_words": 0,
        "weight_decay": 0.0,
        "max_eval_samples": 64,
        # A twentieth of a thousand documents is too few to tell a usual gain from chance.
        "validation_split_percentage": 10.0,
    }
    score_labels: Mapping[str, str] = {"eval_vectors_loss": "Held-out cosine distance from the targets"}
    adapting_budget, adapting_rate_factor, embedding_rate_factor = (240.0, 10.0), 0.6, 5.0

    @staticmethod
    def suits(origin: str) -> bool:
        from mlm_recipe.models.pooling import is_embedding_model

        return is_embedding_model(origin)

    def check(self) -> None:
        if not self.recipe.model_name_or_path:
            raise RecipeError("objective vectors adapts a trained model. Name one in model_name_or_path.")
        for key in (*TOKENIZER_KEYS, *WORD_KEYS, "forms_pairs"):
            if getattr(self.recipe, key):
                raise RecipeError(
                    f"An embedding model's vectors are trained with its own tokenizer and no pairs. Remove "
                    f"{key.replace('forms_pairs', 'pair_task')}, or give up its vectors with --objective mlm."
                )

    def check_config(self, config: Any, max_seq_length: int) -> None:
        from mlm_recipe.models.backbones import backbone_of

        most = backbone_of(config.model_type).most_positions(config)
        if max_seq_length > most and not self.recipe.has_open_length:
            raise RecipeError("objective vectors cannot extend a model's context. Lower max_seq_length.")

    @property
    def target_share(self) -> float:
        query_length = (SHORTEST_QUERY + LONGEST_QUERY) / 2
        return QUERY_SHARE / query_length + (1 - QUERY_SHARE) / self.recipe.max_seq_length

    def flops_per_token(
        self, configs: list[Any], length: int, candidates: float | None = None, share: float | None = None
    ) -> float:
        from mlm_recipe.models.backbones import encoder_flops

        return 4 / 3 * encoder_flops(configs[0], length, 1.0)  # the teacher has only a forward pass

    def set_up_batches(self) -> None:
        from mlm_recipe.models.embedder import embedder_outline

        embedder = embedder_outline(str(self.recipe.model_name_or_path), self.recipe.prompts)
        template = Template.of(self.tokenizer, pair=False)
        prompts = [embedder.prompt(role).rstrip() for role in ("document", "query")]
        self.openings = [template.start + self.tokenizer.encode(x, add_special_tokens=False) for x in prompts]
        self.end = template.end

    def before_masking(self, sequences: Sequences, negatives: Sequences) -> tuple[Sequences, Arrays]:
        """Some sequences are cut into crops as short as queries, whose special tokens and prompts take the
        place of text."""
        ids, end = sequences.input_ids.copy(), self.end
        documents, positions = np.zeros_like(sequences.document_ids), np.zeros_like(sequences.position_ids)
        is_query = uniform(Purpose.AUXILIARY, sequences.keys) < QUERY_SHARE
        is_text = np.zeros(ids.shape, bool)
        sizes = SHORTEST_QUERY + below(LONGEST_QUERY - SHORTEST_QUERY + 1, Purpose.CROP, sequences.keys)
        for row, own in enumerate(sequences.document_ids):
            opening, crops = self.openings[int(is_query[row])], []
            for piece in (np.flatnonzero(own == number) for number in np.unique(own[own > 0])):
                parts = len(piece) // (sizes[row] + len(opening) + len(end)) if is_query[row] else 1
                crops += np.array_split(piece, max(1, parts))
            for number, at in enumerate(crops, start=1):
                documents[row, at], positions[row, at] = number, np.arange(len(at))
                if len(at) > len(opening) + len(end):
                    ids[row, at[: len(opening)]], ids[row, at[len(at) - len(end) :]] = opening, end
                    is_text[row, at[len(opening) : len(at) - len(end)]] = True
        cut = replace(sequences, input_ids=ids, document_ids=documents, position_ids=positions)
        return cut, {"is_query": is_query, "is_text": is_text}

    def targets(self, sequences: Sequences, probability: float | None) -> Arrays:
        is_first = (sequences.position_ids == 0) & (sequences.document_ids > 0)
        return {"input_ids": sequences.input_ids, "labels": np.where(is_first, sequences.input_ids, UNSCORED)}

    def trained_stocks(self, origin: str, configs: list[Any]) -> tuple[list[Any], set[str]]:
        from torch import nn
        from transformers import AutoModel

        from mlm_recipe.models.pretrained import load_stock

        stock, missing = load_stock(AutoModel, origin, configs[0])
        if any(key.startswith("pooler.") for key in missing):
            stock.pooler = None
        for name, module in stock.named_modules():
            if isinstance(module, nn.Dropout):  # its noise would drown the small change that is asked for
                module.p = 0.0
            module.requires_grad_(not name.startswith("pooler"))
        return [stock], {key for key in missing if not key.startswith("pooler.")}

    def prepare(self, model: Any, corpus: Any, device: Any) -> None:
        from mlm_recipe.models.embedder import Embedder
        from mlm_recipe.models.topic_teacher import TopicTeacher

        first = Embedder.load(str(self.recipe.model_name_or_path), self.recipe.prompts, device)
        self.teacher = TopicTeacher(first, corpus)

    @staticmethod
    def crops(batch: Batch) -> tuple[dict[str, Any], Any]:
        """For each role, the flat positions of its crops and their mask. Then a weight for each crop."""
        import torch

        documents, crops, weights = batch["document_ids"], {}, []
        starts, length = batch["targets"], documents.shape[1]
        is_query = batch["is_query"][starts // length]
        for role, own in (("query", starts[is_query]), ("document", starts[~is_query])):
            # Every process runs both roles, so one that has no crop takes a stand-in of no weight.
            weights.append(torch.ones_like(own) if len(own) else own.new_zeros(1))
            own = own if len(own) else own.new_zeros(1)
            sizes = (documents[own // length] == documents.flatten()[own, None]).sum(1)
            steps = torch.arange(int(sizes.max()), device=own.device)
            mask = steps < sizes[:, None]
            crops[role] = own[:, None] + steps * mask, mask
        return crops, torch.cat(weights)

    def forward(self, model: Any, batch: Batch, reads: str | None) -> tuple[Sums, Any]:
        if not hasattr(self, "teacher"):
            raise RecipeError("objective vectors needs a whole corpus for its targets. Use mlm_recipe.train.")
        crops, weights = self.crops(batch)
        cosines = (self.teacher.vectors(model, batch, crops) * self.teacher.targets(batch, crops)).sum(1)
        return {"vectors_loss_sum": (1 - cosines).mul(weights).sum(), "vectors_count": weights.sum()}, None

    def metrics(self, totals: Mapping[str, float]) -> dict[str, float]:
        count = totals["vectors_count"]
        return {"vectors_loss": totals["vectors_loss_sum"] / count} if count else {}

    @property
    def search_reference(self) -> tuple[str, str]:
        return "initial", str(self.recipe.model_name_or_path)

    def verdict(self, metrics: Mapping[str, Any]) -> tuple[str, str]:
        if (share := metrics.get("trained_weight_share")) is None:
            return "unknown", "Its search is scored when the run ends."
        if (queries := metrics.get("eval_search_queries", 0)) < FEWEST_EXAMPLES:
            return "unknown", (
                f"The original weights are saved, since {queries} held-out sentences are too few to show "
                f"that the trained ones search better. That takes {FEWEST_EXAMPLES}: give more text, or a "
                "larger --validation_split_percentage."
            )
        before = "held-out sentences found their documents with an nDCG@10 of "
        before += f"{metrics['initial_eval_search_ndcg']:.3f} before"
        after = metrics["eval_search_ndcg" if share else "trained_search_ndcg"]
        figures = f"{before}, and {after:.3f} after"
        if (gain := Interval.from_metrics(metrics, "eval_search_gain")) is None:
            saved = "trained" if share else "original"
            return (
                "unknown",
                f"The {saved} weights are saved: {figures}. No interval shows whether that is chance.",
            )
        figures += f" (a gain of {gain.estimate:+.3f}, {gain.bounds('+.3f')})"
        if share:
            averaged = " Its weights are averaged with the original ones to get that." if share < 1 else ""
            return "good", f"The model has adapted: {figures}.{averaged}"
        if gain.estimate <= 0:
            return "poor", f"The model has not improved, so the original weights are saved: {figures}."
        return "unknown", (
            f"It is not known whether the model has improved, so the original weights are saved: {figures}. "
            "A larger --validation_split_percentage would tell more surely."
        )
