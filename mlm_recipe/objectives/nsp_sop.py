"""The pair tasks: next-sentence prediction (NSP) and sentence-order prediction (SOP).

The label changes no length under NSP. Under SOP it swaps two lengths that are alike in distribution.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import PAIR_LABEL_NAMES, Sequences
from mlm_recipe.collation.pairs import NoPairs, PairSequences
from mlm_recipe.collation.randomness import Purpose, below, hashed
from mlm_recipe.collation.sampler import ShuffledStream
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.store import Document, TokenStore, cached_file, keep_newest, map_array
from mlm_recipe.evidence import Interval
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.objectives.base import AuxiliaryObjective, Lead, Loss, Sums, Totals, summed

SAMPLED_CHUNKS, MOST_ONE_SENTENCE_PAIRS = 10_000, 0.25
CHANCE = 0.5  # half of the pairs are false
AT_ONCE, KEPT_FILES, SEQUENCES_AT_ONCE = 2**17, 4, 256
KIND, HASH, INDEX, DOCUMENT, START, SIZE = range(6)
Describe = Callable[[np.ndarray], np.ndarray]  # from chunks' numbers to a line of those six for each
LONE_DOCUMENT = (
    "pair_task nsp draws false pairs from another document, and the text has only one document of two or "
    "more sentences. Add documents, split it with document_separator, or use pair_task sop."
)


class PairTask(AuxiliaryObjective):
    losses = (Loss("pair", "pair", description="Pair task: telling true pairs of segments from false ones"),)
    key, label_keys = "pair_task", PAIR_LABEL_NAMES
    score_labels: Mapping[str, str] = {
        "eval_pair_accuracy": "Held-out pair accuracy",
        "eval_overlap_rule_accuracy": "The same for a rule that counts shared rare words",
    }
    forms_pairs = keeps_head = True
    head_order = -1

    @classmethod
    def is_wanted(cls, recipe: Recipe) -> bool:
        return recipe.pair_task != "none"

    @classmethod
    def setting(cls, recipe: Recipe) -> str:
        return recipe.pair_task

    def check(self) -> None:
        if not self.recipe.main_objective.masks:
            raise RecipeError(
                f"objective {self.recipe.objective} cannot go with pair_task {self.recipe.pair_task}: the "
                "pair head reads the first position, which in a decoder has seen neither segment. Set "
                "pair_task to none."
            )

    def check_config(self, config: Any, max_seq_length: int) -> None:
        if "full_attention" in getattr(config, "layer_types", ["full_attention"]):
            return
        if config.sliding_window * config.num_hidden_layers < max_seq_length - 1:
            raise RecipeError(
                "A pair task reads the first position, and with only sliding attention that position cannot "
                "see the whole sequence. Add a full_attention layer to layer_types, or set pair_task to none."
            )

    def check_text(self, stats: Mapping[str, Any]) -> None:
        if self.recipe.pair_task == "nsp" and stats.get("stretch") and stats["whole_documents"] == 1:
            raise NoPairs(LONE_DOCUMENT)  # though it was cut into several

    def layout(self, store: TokenStore, length: int) -> PairSequences:
        kind = NextSentences if self.recipe.pair_task == "nsp" else SentenceOrders
        return kind(store, Template.of(self.tokenizer, pair=True), length)

    def example_pairs(self, documents: list[Document], keys: np.ndarray, longest: int) -> Sequences:
        """One from each of a user's examples."""
        if not (documents := [document for document in documents if len(document.ids) >= 2]):
            raise RecipeError("A pair needs an example of two or more tokens. Filter out shorter ones.")
        store, template = TokenStore.in_memory(documents), Template.of(self.tokenizer, pair=True)
        length = min(longest, 2 * max(len(each.ids) for each in documents) + template.overhead)
        # With no other document to draw from, the pair is a true one.
        is_alone = self.recipe.pair_task == "nsp" and len(documents) == 1
        layout = SentenceOrders(store, template, length) if is_alone else self.layout(store, length)
        _, first, chunks = np.unique(layout.documents, return_index=True, return_counts=True)
        keys = keys[: len(first)]
        index = first + below(chunks, Purpose.SEQUENCE, keys)
        sequences = layout.sequences(index, int(keys[0] >> 1), with_words=True, all_true=is_alone)
        sequences.keys, used = keys, int(sequences.document_ids.sum(axis=1).max())
        for name in ("input_ids", "document_ids", "position_ids", "token_type_ids", "opens_word"):
            setattr(sequences, name, np.ascontiguousarray(getattr(sequences, name)[:, :used]))
        return sequences

    def caption(self, sequence: dict[str, Any]) -> str:
        false = "random second segment" if self.recipe.pair_task == "nsp" else "swapped"
        return false if sequence["pair_label"] else "true pair"

    def new_head(self, model: Any) -> Any:
        from torch import nn

        from mlm_recipe.models.network import SideHead

        is_stock = self.is_wanted(self.recipe) and model.objective.fills_masks and model.backbone.pair_head
        return None if is_stock else SideHead(model.config, 2, nn.Tanh())

    def sums(self, model: Any, batch: Batch, hidden: Any) -> Sums:
        from torch.nn.functional import cross_entropy

        labels, first = self.labels_in(batch), hidden[:, 0]
        head = getattr(model, self.head_name, None)
        logits = model.backbone.pair_head(model.stock, first) if head is None else head(first)
        losses = cross_entropy(logits.float(), labels, reduction="none")
        return summed(self.name, losses, logits.argmax(1) == labels, labels != UNSCORED)

    def leads(self, totals: Totals) -> dict[str, Lead]:
        pairs = totals["pair_count"]
        return {"pair": Lead(totals["pair_correct"] / pairs - CHANCE, pairs)} if pairs else {}

    def doubt(self, metrics: Mapping[str, Any]) -> str | None:
        task, accuracy = self.recipe.pair_task.upper(), metrics.get("eval_pair_accuracy")
        unknown = f"It is not known whether it has learned {task}"
        if (lead := Interval.from_metrics(metrics, "eval_pair_lead")) is None:
            if accuracy is None:
                return f"{unknown}: no held-out pair was scored."
            return f"{unknown}: its accuracy of {accuracy:.1%} has no interval."
        bounds = lead._replace(low=max(0, lead.low + CHANCE), high=min(1, lead.high + CHANCE)).bounds(".1%")
        figures = f"its accuracy is {accuracy:.1%} ({bounds})"
        if reason := lead.doubt("pairs"):
            return f"{unknown}: {figures}, against {CHANCE:.0%} by chance, and {reason}."
        if lead.outcome((rule := metrics["eval_overlap_rule_accuracy"]) - CHANCE) != "better":
            return (
                f"At {task} it does not clearly beat counting shared rare words: {figures}, against "
                f"{rule:.1%}."
            )
        return None

    def control_metrics(self, sequences: ShuffledStream, token_counts: np.ndarray) -> dict[str, float]:
        template = Template.of(self.tokenizer, pair=True)
        return {"overlap_rule_accuracy": overlap_rule_accuracy(sequences, template, token_counts)}


class SentenceOrders(PairSequences):
    task = "sop"

    def _segments(
        self, first: np.ndarray, second: np.ndarray, is_false: np.ndarray, index: np.ndarray, draw: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.where(is_false, second, first), np.where(is_false, first, second)

    def warn_of_weak_pairs(self) -> None:
        super().warn_of_weak_pairs()
        _, is_between = self._cuts(np.arange(0, len(self), 1 + len(self) // SAMPLED_CHUNKS), 0)
        if (share := 1 - is_between.mean()) > MOST_ONE_SENTENCE_PAIRS:
            log.warning(
                f"{share:.0%} of the pairs are one sentence cut in two. Their order is easy to tell, so the "
                "pair accuracy will flatter the model. Raise max_seq_length to hold several sentences."
            )


class NextSentences(PairSequences):
    task = "nsp"

    def __init__(self, store: TokenStore, template: Template, length: int) -> None:
        super().__init__(store, template, length)
        self._by_draw: dict[int, np.ndarray] = {}
        if self.documents[0] == self.documents[-1]:
            raise NoPairs(LONE_DOCUMENT)

    def _segments(
        self, first: np.ndarray, second: np.ndarray, is_false: np.ndarray, index: np.ndarray, draw: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if draw not in self._by_draw:  # a batch can straddle two epochs, so the last draw stays too
            self._by_draw = dict([*self._by_draw.items()][-1:]) | {draw: self._negatives(draw)}
        start, size = self._by_draw[draw][index].T
        return first, np.stack([np.where(is_false, start, second[0]), np.minimum(size, second[1])])

    def _negatives(self, draw: int) -> np.ndarray:
        def describe(index: np.ndarray) -> np.ndarray:
            cut, is_between = self._cuts(index, draw)
            size, order = self.ends[index] - cut, hashed(Purpose.PAIR_NEGATIVE, draw, index)
            columns = (is_between * self.length + size, order, index, self.documents[index], cut, size)
            return np.stack([column.astype(np.uint64) for column in columns], axis=1)

        def blocks() -> Iterator[np.ndarray]:
            scratch = folder if folder and os.access(folder, os.W_OK) else None
            return negative_segments(len(self), describe, 2 * self.length, scratch)

        folder, name = self.store.folder, f"donors_{self.template.room(self.length)}_{draw}"
        if len(self) <= AT_ONCE or not (path := cached_file(self.store, name, blocks)):
            return np.concatenate([*blocks()])
        table = map_array(path, "<i8").reshape(-1, 2)
        keep_newest(path, "donors_*", KEPT_FILES)
        return table


def negative_segments(
    chunks: int, describe: Describe, kinds: int, scratch: Path | None
) -> Iterator[np.ndarray]:
    """For each chunk in turn, the start and size of a second segment in another document, in blocks.

    Chunks are sorted by their second segment's kind and length, and at random among equals. Each takes that
    of the next in another document, so a false segment begins and ends as a true one does. A large corpus is
    sorted on disk, a slice at a time.
    """
    with ExitStack() as files:

        def table(columns: int) -> np.ndarray:
            if chunks <= AT_ONCE:
                return np.empty((chunks, columns), np.uint64)
            file = files.enter_context(tempfile.TemporaryFile(dir=scratch))
            for _ in range(0, chunks, AT_ONCE):  # written out, or a full disk would be a crash
                file.write(bytes(8 * columns * AT_ONCE))
            file.flush()
            return np.memmap(file, np.uint64, shape=(chunks, columns))

        ordered, negatives = table(6), table(2)
        _sort(ordered, describe, kinds)
        _pair_up(ordered, negatives)
        yield from (negatives[at : at + AT_ONCE].astype(np.int64) for at in range(0, chunks, AT_ONCE))


def _sort(ordered: np.ndarray, describe: Describe, kinds: int) -> None:
    """Deals the lines into buckets by their kind and their hash's first bits, and then sorts the buckets."""
    chunks, bits = len(ordered), (len(ordered) // AT_ONCE).bit_length()

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for at in range(0, chunks, AT_ONCE):
            lines = describe(np.arange(at, min(chunks, at + AT_ONCE)))
            yield lines, (lines[:, KIND] << bits | lines[:, HASH] >> 1 >> 63 - bits).astype(np.int64)

    sizes = np.zeros(kinds << bits, np.int64)
    for _, buckets in blocks():
        np.add.at(sizes, buckets, 1)
    ends = np.cumsum(sizes) - sizes
    for lines, buckets in blocks():
        order = np.argsort(buckets, kind="stable")
        buckets = buckets[order]
        ordered[ends[buckets] + np.arange(len(order)) - np.searchsorted(buckets, buckets)] = lines[order]
        np.add.at(ends, buckets, 1)
    start = 0
    while start < chunks:
        end = ends[np.searchsorted(ends, min(chunks, start + AT_ONCE))]
        lines = ordered[start:end]
        lines[:], start = lines[np.lexsort((lines[:, HASH], lines[:, KIND]))], end


def _pair_up(ordered: np.ndarray, negatives: np.ndarray) -> None:
    """From the end, whose document has none after it and borrows from the one before."""
    last, starts = ordered[-1, DOCUMENT], range(0, len(ordered), AT_ONCE)[::-1]
    others = (lines[lines[:, DOCUMENT] != last] for lines in (ordered[at : at + AT_ONCE] for at in starts))
    last_negative = next(lines[-1] for lines in others if len(lines))
    following = np.stack([ordered[-1], last_negative])
    for at in starts:
        lines = np.concatenate([ordered[at : at + AT_ONCE], following])
        run_starts = np.flatnonzero(np.diff(lines[:, DOCUMENT])) + 1
        taken = lines[run_starts[np.searchsorted(run_starts, np.arange(len(lines) - 2), side="right")]]
        negatives[lines[:-2, INDEX]] = taken[:, [START, SIZE]]
        following = np.stack([lines[0], taken[0]])


def overlap_rule_accuracy(pairs: ShuffledStream, template: Template, token_counts: np.ndarray) -> float:
    """How well the pairs are told with no model, by the rare words that their two segments share.

    The best threshold on either half of the pairs is scored on the other half.
    """
    rarity, overlaps, labels = np.log(token_counts.sum() / (token_counts + 1)) ** 2, [], []
    for start in range(0, len(pairs), SEQUENCES_AT_ONCE):
        sequences = pairs.read(range(start, min(start + SEQUENCES_AT_ONCE, len(pairs))))
        assert sequences.pair_labels is not None
        labels += sequences.pair_labels.tolist()
        for ids, is_filled in zip(sequences.input_ids, sequences.document_ids, strict=True):
            text = ids[is_filled > 0][len(template.start) : -len(template.end) or None]
            cut = int(np.argmax(text == template.middle[0]))
            first, second = np.unique(text[:cut]), np.unique(text[cut + len(template.middle) :])
            shared = rarity[np.intersect1d(first, second, assume_unique=True)].sum()
            overlaps.append(shared / np.sqrt(rarity[first].sum() * rarity[second].sum() + 1e-9))
    overlap, is_false, hits = np.array(overlaps), np.array(labels, dtype=bool), 0
    for half in (0, 1):
        is_fitted = np.arange(len(overlap)) % 2 == half
        candidates = np.quantile(overlap, np.linspace(0, 1, 101))[:, None]
        is_right = (overlap <= candidates) == is_false
        hits += int(is_right[is_right[:, is_fitted].sum(1).argmax(), ~is_fitted].sum())
    return hits / len(overlap)
