"""A run's evaluations: its held-out metrics, their controls, and the intervals that its verdict needs."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import torch

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.held_out import ShuffledWords
from mlm_recipe.collation.run_data import RunData
from mlm_recipe.config.objectives import objectives_of
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import unigram_loss, unigram_losses
from mlm_recipe.evidence import jackknife_interval
from mlm_recipe.training.held_out import HeldOutScorer, control_metrics
from mlm_recipe.training.metrics import Totals, mixed_metrics, mixed_totals, position_metrics

MOST_PIECES_PER_WORD = 4
GROUPS = 16  # of sequences, for the jackknife. Each is a batch at the least, so more would be slower

Stage = Literal["first", "interim", "last"]


class HeldOutTexts:
    """A run's `eval_dataset`: each corpus's held-out sequences, and the controls that they are judged by."""

    def __init__(
        self,
        data: RunData,
        recipe: Recipe,
        stage: Callable[[], Stage],
        score_tasks: Callable[[], dict[str, float]],
    ) -> None:
        self.texts, self.corpus, self.recipe = data.held_out, data.corpus, recipe
        self.stage, self.score_tasks, self.main = stage, score_tasks, recipe.main_objective
        never_mask = recipe.never_mask if self.main.masks else None
        self.unigram_loss = unigram_loss(data.corpus, never_mask)
        self.unigram_losses = torch.from_numpy(unigram_losses(data.corpus, never_mask)).float()
        # Not where a "word" is a phrase or a gene, whose inside is much of what there is to learn.
        has_words = data.corpus.texts[0].stats["pieces_per_word"] < MOST_PIECES_PER_WORD
        self.checks_word_order = has_words and self.main.names_tokens and not recipe.model_name_or_path
        # The judged loss before the first step: of all groups, and then without each in turn.
        self.initial_losses: list[float] = []
        self.was_partial = False  # whether the latest evaluation left some sequences out

    def __len__(self) -> int:
        return len(self.texts)

    def metrics(self, scorer: HeldOutScorer, collator: PretrainingCollator) -> dict[str, float]:
        stage, objectives = self.stage(), scorer.model.objectives
        if self.main.names_tokens:
            scorer = dataclasses.replace(scorer, unigram_losses=self.unigram_losses.to(scorer.device))
        # The best checkpoint can only be chosen among scores of the same sequences.
        is_sampled = stage == "interim" and not self.recipe.load_best_model_at_end
        sizes = [len(text.streams[0]) for text in self.texts]
        most = (is_sampled and self.recipe.interim_eval_samples) or self.recipe.max_eval_samples
        self.was_partial = most < max(sizes)
        mixed_sizes = [size for size, text in zip(sizes, self.texts, strict=True) if text.weight]
        groups = min(GROUPS, most, max(mixed_sizes, default=1))
        grouped = [scorer.text_totals(text.streams, collator, groups, most) for text in self.texts]

        def parts(left_out: int | None) -> list[tuple[str, float, Totals]]:
            kept = ([totals for group, totals in enumerate(own) if group != left_out] for own in grouped)
            return [(x.name, x.weight, Totals.of(own)) for x, own in zip(self.texts, kept, strict=True)]

        whole = parts(None)
        metrics = mixed_metrics(whole, objectives) | {"sequences": sum(min(size, most) for size in sizes)}
        metrics |= position_metrics(whole[0][2], scorer.model.networks[-1].position_bands)
        if "loss" in metrics:
            replicates = [mixed_totals(parts(left_out)) for left_out in (None, *range(groups))]
            metrics |= _leads(replicates, objectives) | self._controls
            if self.main.names_tokens:
                metrics |= self._gain_since_start(replicates, stage)
                metrics["word_frequency_loss"] = self.unigram_loss
        metrics |= self.score_tasks()
        if self.checks_word_order and stage == "last":
            shuffled = scorer.totals(ShuffledWords(self.texts[0].streams[0], collator))
            name = self.main.token_loss
            metrics["word_order_gain"] = _mean_loss(shuffled, name) - _mean_loss(whole[0][2], name)
        return metrics

    @cached_property
    def _controls(self) -> dict[str, float]:
        """Returns the scores of rules with no model, as the weights mix the corpora."""
        objectives, stores = objectives_of(self.recipe, self.corpus.tokenizer), self.corpus.texts
        held_out = {text.name: text.held_out for text in stores}
        scored = [
            (own, text.weight)
            for text in self.texts
            if text.weight and (own := control_metrics(objectives, text.streams, held_out[text.name]))
        ]
        weights = [weight for _, weight in scored]
        names = scored[0][0] if scored else ()
        return {name: statistics.fmean([own[name] for own, _ in scored], weights) for name in names}

    def _gain_since_start(self, replicates: list[Totals], stage: Stage) -> dict[str, float]:
        """Returns how far the judged loss has fallen since the first evaluation, on the same targets."""
        part = self.main.judged_part(replicates[0])
        losses = [_mean_loss(totals, part) for totals in replicates]
        if stage == "first":
            self.initial_losses = losses
        elif not self.was_partial and len(losses) == len(self.initial_losses):
            gain, *others = (before - now for before, now in zip(self.initial_losses, losses, strict=True))
            if interval := jackknife_interval(gain, others, round(replicates[0][f"{part}_count"])):
                return interval.as_metrics("start_lead")
        return {}


def _leads(replicates: list[Totals], objectives: Sequence[Any]) -> dict[str, float]:
    """Returns each lead with its interval, from the totals of all groups and then of all but each one."""
    metrics: dict[str, float] = {}
    for objective in objectives:
        whole, *others = map(objective.leads, replicates)
        for name, lead in whole.items():
            # A group that held every example leaves nothing, and then there is no interval.
            if all(name in own for own in others):
                without_each = [own[name].value for own in others]
                if interval := jackknife_interval(lead.value, without_each, round(lead.examples)):
                    metrics |= interval.as_metrics(f"{name}_lead")
    return metrics


def _mean_loss(totals: Totals, name: str) -> float:
    return totals[f"{name}_loss_sum"] / max(1, totals[f"{name}_count"])
