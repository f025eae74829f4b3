"""What an objective offers. `config/objectives.py` lists them, and docs/contributing.md adds one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import Layout, Sequences
from mlm_recipe.collation.randomness import Purpose, uniform
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.vocabulary import has_few_tokens
from mlm_recipe.messages import RecipeError

Arrays = dict[str, np.ndarray]
Sums = dict[str, Any]  # they add up across batches and processes
Totals = Mapping[str, float]  # the sums, added up; a missing one is 0
UNIGRAM_BASELINE = ("unigram baseline", "word_frequency_loss")
COMMON = 1e-3  # a token of this frequency has half the weight of a rare one
WEIGHTS_FADE_FROM = 3e6  # tokens


def faded(weight: float, tokens: float, fades_from: float) -> float:
    """An auxiliary loss's weight in a run of so many tokens, to two figures."""
    return float(f"{weight * min(1, fades_from / tokens) ** 0.5:.2g}")


class Loss(NamedTuple):
    """It is summed as NAME_loss_sum, NAME_correct and NAME_count, and logged as NAME_loss and so on."""

    name: str
    label: str  # as in "MLM loss"
    shares: tuple[str, ...] = ("accuracy",)  # shown beside it
    baseline: tuple[str, str] | None = None  # the label and the metric of a loss to beat
    unit: str = "in nats"
    description: str = ""  # for the model card


class Lead(NamedTuple):
    """How far a model is ahead of a trivial rival on held-out text, and on how many examples."""

    value: float
    examples: float


def summed(name: str, losses: Any, is_correct: Any, is_scored: Any) -> Sums:
    values = {"loss_sum": losses * is_scored, "correct": is_correct * is_scored, "count": is_scored}
    return {f"{name}_{part}": value.sum() for part, value in values.items()}


def means(totals: Totals, name: str, source: str | None = None) -> dict[str, float]:
    source = source or name
    if not (count := totals[f"{source}_count"]):
        return {}
    return {
        f"{name}_loss": totals[f"{source}_loss_sum"] / count,
        f"{name}_accuracy": totals[f"{source}_correct"] / count,
    }


class Objective:
    """It holds no weights. Its head is a child of the model, named and saved as `head_name`."""

    losses: tuple[Loss, ...]  # the last is its own
    label_keys: tuple[str, ...]  # of a batch, which holds one of them where it is to be scored
    score_labels: Mapping[str, str] = {}  # the metrics that a report and a card show
    forms_pairs = False  # of segments in the tokenizer's pair template, which it reads at the first position
    reads_all_positions = False  # which costs the whole last layer
    needs_negatives = False
    is_scored_held_out = True
    keeps_head = False  # when a trained model is continued
    head_order = 0  # a stored optimizer knows the weights by their order

    def __init__(self, recipe: Recipe, tokenizer: Any = None) -> None:
        self.recipe, self.tokenizer = recipe, tokenizer
        self.name = self.losses[-1].name
        self.head_name = f"{self.name}_head"

    def check(self) -> None:
        """Refuses a recipe that it cannot go with."""

    def check_config(self, config: Any, max_seq_length: int) -> None:
        """Refuses a model that it cannot train."""

    def check_text(self, stats: Mapping[str, Any]) -> None:
        """Refuses a prepared text that it cannot learn from."""

    def layout(self, store: TokenStore, length: int) -> Layout | None:
        """Its own way to cut a corpus into sequences, in place of packing."""
        return None

    @classmethod
    def may_read_crops(cls, recipe: Recipe) -> bool:
        """`Sequences.nearby_ids`. Sequences are laid out before the open keys are chosen."""
        return False

    def set_up_batches(self) -> None:
        """Builds the tables that its part of a batch needs."""

    def before_masking(self, sequences: Sequences, negatives: Sequences) -> tuple[Sequences, Arrays]:
        """The sequences to mask, and its arrays of the batch. `negatives` are the step's first sequences."""
        return sequences, {}

    def after_masking(self, sequences: Sequences, arrays: Arrays) -> Arrays:
        """Its arrays that follow from the masked ones."""
        return {}

    def caption(self, sequence: dict[str, Any]) -> str | None:
        """What `preview` says of one sequence of a batch."""
        return None

    def new_head(self, model: Any) -> Any:
        """A module, if it has weights that the stock class lacks."""
        return None

    def attach(self, model: Any, other_stocks: list[Any]) -> None:
        if (head := self.new_head(model)) is not None:
            model.add_module(self.head_name, head)

    def note_counts(self, model: Any, token_counts: np.ndarray) -> None:
        """Before a run's first step, with how often each token occurs."""

    def initialise(self, model: Any, texts: Sequence[tuple[np.ndarray, float]]) -> None:
        """Changes the first weights of a new model. `texts` holds each corpus's ids and weight."""

    @property
    def loss_weights(self) -> dict[str, float]:
        return {loss.name: 1.0 for loss in self.losses}

    def labels_in(self, batch: Batch) -> Any:
        return next((batch[key] for key in self.label_keys if key in batch), None)

    def counts(self, batch: Batch, real_tokens: int) -> dict[str, int]:
        """What each of `loss_weights` will be divided by, known before the model runs."""
        labels = self.labels_in(batch)
        return {self.name: 0 if labels is None else int((labels != UNSCORED).count_nonzero())}

    def sums(self, model: Any, batch: Batch, hidden: Any) -> Sums:
        """From the last hidden states, as (sequences, the positions that it reads, width)."""
        return {}

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {key: value for loss in self.losses for key, value in means(totals, loss.name).items()}

    def leads(self, totals: Totals) -> dict[str, Lead]:
        """Returns what its verdict rests on. A run logs each one with its interval, as eval_NAME_lead."""
        return {}

    def doubt(self, metrics: Mapping[str, Any]) -> str | None:
        """Returns a sentence for the verdict, if a run has not shown that it learned this objective."""
        return None

    def control_metrics(self, sequences: Any, token_counts: np.ndarray) -> dict[str, float]:
        """Returns what a rule with no model scores on the held-out sequences of its own `layout`."""
        return {}


class MainObjective(Objective):
    """It chooses the stock class and runs the encoder. Its first loss is the one that is watched."""

    description: str  # for the card
    default_model_type: str
    preview_note: str | None = None
    judged_at: str  # where its loss compares with the unigram baseline
    label_keys: tuple[str, ...] = ("labels",)
    keys: tuple[str, ...] = ()  # of the recipe, which another main objective may not use
    defaults: Mapping[str, Any] = {}  # where they differ from the recipe's
    loss_parts: tuple[str, ...] = ()  # of the first loss, each with metrics of its own
    names_tokens = True  # by a vocabulary head, whose loss compares with the unigram baseline
    masks = False  # then it needs a mask token
    fills_masks = False  # the saved model does, by its own head
    runs_any_model = False  # its own `forward` does, also one with no row among the backbones
    gets_auxiliaries = False  # by default; otherwise only those that the user asks for
    offset = 0  # how many positions before its target a token is predicted
    sees_its_targets = False  # so that a low loss means nothing
    adapting_budget = (600.0, 15.0)  # a trained model's default: those seconds, or those epochs if fewer
    adapting_rate_factor = 1.0  # on its default learning rate
    embedding_rate_factor = 1.0  # on the learning rate of the token embeddings, under a Trainer's optimizer
    # Whether it takes a trained model of that name from masked LM, where the recipe names no objective.
    suits: Callable[[str], bool] | None = None

    def prepare(self, model: Any, corpus: Any, device: Any) -> None:
        """Builds what its loss needs and no checkpoint holds, whenever a run starts or resumes."""

    @property
    def token_loss(self) -> str:
        return self.losses[0].name

    @property
    def target_share(self) -> float:
        """Of the real tokens, as expected over the run."""
        return 1.0

    @property
    def signal_density(self) -> float:
        return self.target_share

    def targets(self, sequences: Sequences, probability: float | None) -> Arrays:
        """The `input_ids` and the `labels`."""
        raise NotImplementedError

    def other_configs(self, config: Any, origin: str | None) -> list[Any]:
        """Of any further networks. `origin` names the model if that is a trained one."""
        return []

    def new_stocks(self, configs: list[Any]) -> list[Any]:
        from mlm_recipe.models.configs import language_class

        return [language_class(configs[0], self.recipe.forms_pairs).from_config(configs[0])]

    def trained_stocks(self, origin: str, configs: list[Any]) -> tuple[list[Any], set[str]]:
        """And the weights that the files of the first lack."""
        from mlm_recipe.models.pretrained import language_stock

        stock, missing = language_stock(origin, configs[0], self.recipe.forms_pairs)
        return [stock], missing

    def counts(self, batch: Batch, real_tokens: int) -> dict[str, int]:
        return {loss.name: len(batch["targets"]) for loss in self.losses}

    def forward(self, model: Any, batch: Batch, reads: str | None) -> tuple[Sums, Any]:
        """Its sums, and the hidden states that the objectives read: of "all" positions, or the "first"."""
        prediction = model.predict(batch, reads)
        return self.token_sums(model, batch, prediction), prediction.hidden

    def token_sums(self, network: Any, batch: Batch, prediction: Any) -> Sums:
        sums = prediction.scores.sums(self.token_loss)
        if prediction.softmax_gap is not None:
            return sums | prediction.softmax_gap.sums("softmax_gap")
        return sums if network.training else sums | network.sums_by_position(batch, prediction.scores)

    def flops_per_token(
        self, configs: list[Any], length: int, candidates: float | None = None, share: float | None = None
    ) -> float:
        """Of a training step with all of the recipe's objectives. `share` replaces `target_share`."""
        from mlm_recipe.models.backbones import flops_per_token

        reads_all = any(each.reads_all_positions for each in self.recipe.objectives)
        share = self.target_share if share is None else share
        return flops_per_token(configs[0], length, share, candidates, reads_all)

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = super().metrics(totals)
        # A sampled softmax flatters these. They stay true by its mean gap from the whole one, which a few
        # targets show well, since it varies far less than the loss itself does.
        for key, gap in means(totals, self.token_loss, "softmax_gap").items():
            metrics[key] = max(0.0, metrics[key] + gap)
        for part in self.loss_parts:
            metrics |= means(totals, part)
        return metrics

    def judged_part(self, totals: Totals) -> str:
        """Returns the name under which the loss of `loss_to_judge` is summed."""
        return self.token_loss

    def unigram_sums(self, batch: Batch, unigram_losses: Any) -> Sums:
        """Returns the unigram baseline's summed loss at a batch's targets, from its loss for each id."""
        labels = batch["labels"]
        return {f"{self.token_loss}_unigram_sum": unigram_losses[labels[labels != UNSCORED]].sum()}

    def leads(self, totals: Totals) -> dict[str, Lead]:
        part = self.judged_part(totals)
        if not (self.names_tokens and (targets := totals[f"{part}_count"])):
            return {}
        gain = totals[f"{part}_unigram_sum"] - totals[f"{part}_loss_sum"]
        return {"unigram": Lead(gain / targets, targets)}

    def loss_to_judge(self, metrics: Mapping[str, Any]) -> float | None:
        """The held-out loss that compares with the unigram baseline."""
        return metrics.get(f"eval_{self.token_loss}_loss")

    @property
    def search_reference(self) -> tuple[str, str] | None:
        """If it trains vectors: a word and a model's name. That model's search is scored beside the run's,
        as WORD_eval_search_ndcg. With "initial", its weights are saved unless the run's search better."""
        return None

    def verdict(self, metrics: Mapping[str, Any]) -> tuple[str, str] | None:
        """A grade and its grounds, where they do not come from the unigram baseline."""
        return None

    def judge(self, metrics: Mapping[str, Any], figures: str) -> tuple[str | None, str]:
        """For a model that beats that baseline: what it still fails at, and the verdict's figures."""
        return None, figures


class AuxiliaryObjective(Objective):
    key: str  # of the recipe, which turns it on

    @classmethod
    def is_wanted(cls, recipe: Recipe) -> bool:
        return bool(getattr(recipe, cls.key))

    @classmethod
    def setting(cls, recipe: Recipe) -> str:
        """What a model and its collator must agree on."""
        return "set" if cls.is_wanted(recipe) else "not set"

    def with_open_keys(self, config: Any, tokens: float) -> Recipe:
        """The recipe, with its keys chosen for a run of that many tokens."""
        return self.recipe


class SequenceShare(AuxiliaryObjective):
    """One that takes a share of the packed training sequences, and weighs a token by its rarity.

    A sequence's objective follows from its key, and its negatives from its step. So no way of dividing a
    step changes a loss.
    """

    weight_key: str
    usual_weight: float
    reads_all_positions, needs_negatives, is_scored_held_out = True, True, False

    @staticmethod
    def draws(sequences: Sequences) -> np.ndarray:
        return uniform(Purpose.AUXILIARY, sequences.keys)

    def check(self) -> None:
        recipe = self.recipe
        keys = [each.key for each in recipe.objectives if isinstance(each, SequenceShare)]
        if sum(getattr(recipe, key) for key in keys) > 1 + 1e-9:
            raise RecipeError(
                f"{' and '.join(keys)} divide the sequences, so they sum to at most 1. Lower one."
            )
        if rival := self._rival:
            raise RecipeError(f"{' and '.join(keys)} cannot go with {rival}. Give each share as 0.")

    @property
    def _rival(self) -> str | None:
        if not (self.recipe.main_objective.masks or self.recipe.teacher):
            return f"objective {self.recipe.objective}"
        return f"pair_task {self.recipe.pair_task}" if self.recipe.forms_pairs else None

    def usual_share(self, config: Any, tokens: float) -> float:
        raise NotImplementedError

    def with_open_keys(self, config: Any, tokens: float) -> Recipe:
        """Comparing texts is soon learned, and then only takes from learning the language. So it fades."""
        share, weight = getattr(self.recipe, self.key), getattr(self.recipe, self.weight_key)
        if share is None:
            suits = not self._rival and not has_few_tokens(self.tokenizer)
            share = self.usual_share(config, tokens) if suits else 0.0
        if share and not weight:
            weight = faded(self.usual_weight, tokens, WEIGHTS_FADE_FROM)
        return self.recipe.replace(**{self.key: share, self.weight_key: weight})

    @property
    def loss_weights(self) -> dict[str, float]:
        return {self.name: getattr(self.recipe, self.weight_key) or self.usual_weight}

    def note_counts(self, model: Any, token_counts: np.ndarray) -> None:
        """Two texts that share a rare word have more in common."""
        import torch

        log_weights, counts = model.get_submodule(self.head_name).log_weights, torch.from_numpy(token_counts)
        log_weights.data[: len(counts)] = -(counts / counts.sum().clamp(min=1) / COMMON).log1p()
