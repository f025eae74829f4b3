"""Fits an encoder to a labelled task: wholly, as a stock task model, or with a linear probe."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm
from transformers import AutoModel, set_seed

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.corpus.tokenization.vocabulary import id_count
from mlm_recipe.finetune import probing
from mlm_recipe.finetune.characters import add_characters, add_embeddings
from mlm_recipe.finetune.steps import TOKENS_FOR_AN_EXAMPLE, Encoded, run_steps, steps_of
from mlm_recipe.finetune.tags import cut_as_plain_text, is_bio
from mlm_recipe.finetune.task import Example, Task
from mlm_recipe.finetune.task_models import (
    Answer,
    answer_from,
    answers,
    last_layer,
    task_class,
    task_config,
    task_logits,
)
from mlm_recipe.finetune.windows import Window, WindowCutter, bounded, pooled
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import backbone_of, longest_sequence, shape_of
from mlm_recipe.models.kernels.pointwise import use_quick_dropout
from mlm_recipe.models.pretrained import load_stock, missing_heads, stored_config
from mlm_recipe.training import devices

BASE_LEARNING_RATE, BASE_WIDTH, HEAD_FACTOR, SHOWN_TOKENS = 4e-5, 768, 3, 30


class Fit(NamedTuple):
    answers: list[Answer]  # for each held-out example
    model: Any  # a probe has none


class TaskFitter:
    """One model and one task."""

    def __init__(self, name: str, task: Task, options: FinetuneOptions) -> None:
        self.name, self.task, self.options, self.classes = name, task, options, task.classes
        self.config = stored_config(name)
        self.tokenizer = load_tokenizer(name, "clm")  # which asks for no mask token
        self.length = options.max_seq_length or longest_sequence(self.config, self.tokenizer)
        if self.length > (most := backbone_of(self.config.model_type).most_positions(self.config)):
            raise RecipeError(
                f"'{name}' has positions for {most:,} tokens, and max_seq_length is {self.length:,}. Leave "
                "that out: longer texts are read in windows."
            )
        self.device = devices.device_type(Recipe(trainer_options={"use_cpu": options.use_cpu}))
        self.is_mixed = devices.choose_precision(options.precision, self.device) == "bf16"
        missing_heads(name, *load_stock(AutoModel, name, self.config))
        self.task_class = task_class(task.kind, self.config) if options.mode == "full" else AutoModel
        self.known_ids = id_count(self.tokenizer)
        self.characters = add_characters(self.tokenizer, [x for each in task.train for x in each.texts], name)
        self.cutter = WindowCutter(self.tokenizer, self.config, self.length, task.kind == "tagging")
        self.numbers = {name: number for number, name in enumerate(self.classes)}
        if task.kind == "regression":
            values = [example.labels[0] for example in task.train]
            self.mean, self.scale = statistics.fmean(values), statistics.pstdev(values)
        self._frozen: list[Tensor] = []  # the trained encoder's features, which no seed changes

    def describe(self) -> dict[str, Any]:
        """Logs one example as the model will see it, and returns how the texts are read."""
        first = next((each for each in self.task.train if len(set(each.labels)) > 1), self.task.train[0])
        window = next(self.cutter(first.texts))
        tokens = self.tokenizer.convert_ids_to_tokens(window.ids)
        for at, tag in zip(window.words or (), first.labels, strict=False):
            tokens[at] += f"/{tag}"
        if len(tokens) > 2 * SHOWN_TOKENS:
            tokens[SHOWN_TOKENS:-SHOWN_TOKENS] = ["..."]
        label = "" if window.words else f" -> {first.labels[0]!r}"
        log.info(f"The model will see: {' '.join(map(str.strip, tokens))}{label}")
        if long := sum(len(each.windows) > 1 for each in self._encoded):
            log.info(
                f"{long:,} of the training texts are over {self.length:,} tokens, and are read in windows."
            )
        return {"max_seq_length": self.length, "long_texts": long} | self.characters

    def fit(self, seed: int, is_trained: bool = True) -> Fit:
        """Fits a copy of the encoder, and labels each held-out example."""
        set_seed(seed)
        if self.options.mode == "probe":
            return Fit(self._probe(seed, is_trained), None)
        model = self._tuned(seed, is_trained).eval()
        texts = tqdm(
            [each.texts for each in self.task.held_out], "Scoring", leave=False, disable=None, delay=1
        )
        return Fit(list(answers(model, self.task.kind, self.cutter, texts)), model)

    def _targets(self, labels: Iterable[Any]) -> Tensor:
        if self.task.kind == "multi_label":
            return torch.tensor([[float(name in several) for name in self.classes] for several in labels])
        if self.task.kind == "regression":
            return torch.tensor([(value - self.mean) / self.scale for value in labels])
        return torch.tensor([self.numbers[name] for name in labels])

    @cached_property
    def _encoded(self) -> list[Encoded]:
        found, has_bio = [], self.task.kind == "tagging" and is_bio(self.classes)
        for number, (texts, labels) in enumerate(self.task.train):
            # `predict` cuts plain text into smaller words than a file of tags has, so half are seen that way.
            if (
                has_bio
                and number % 2
                and self.numbers.keys() >= set((cut := cut_as_plain_text(texts, labels))[1])
            ):
                texts, labels = cut
            windows, targets = list(self.cutter(texts)), self._targets(labels)
            if self.task.kind == "tagging":
                parts = targets.split([len(window.words or ()) for window in windows])
                found += [Encoded([window], own) for window, own in zip(windows, parts, strict=True)]
            else:
                found.append(Encoded(windows, targets))
        return found

    def _autocast(self) -> Any:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.is_mixed)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.task.kind == "multi_label":
            return nn.functional.binary_cross_entropy_with_logits(outputs, targets.to(self.device))
        if self.classes:
            return nn.functional.cross_entropy(outputs, targets.to(self.device))
        return nn.functional.mse_loss(outputs[:, 0], targets.to(self.device))

    @torch.no_grad()
    def _in_label_units(self, layer: nn.Linear) -> None:
        """A regression learns standardised labels, and a stock pipeline would not undo that."""
        if self.task.kind == "regression":
            layer.weight *= self.scale
            if layer.bias is not None:
                layer.bias.mul_(self.scale).add_(self.mean)

    def _new_model(self, is_trained: bool) -> Any:
        config = task_config(self.config, self.task.kind, self.classes, self.cutter.pad_id)
        if is_trained:
            model, missing = load_stock(self.task_class, self.name, config, ignore_mismatched_sizes=True)
            if self.options.mode == "full" and f"{(last := last_layer(model))[0]}.weight" not in missing:
                last[1].reset_parameters()  # it was fitted to other labels
        else:
            model = self.task_class.from_config(config, dtype=torch.float32)
        add_embeddings(model, self.tokenizer, self.known_ids)
        return model.to(self.device)

    def _logits(self, model: Any, batch: Sequence[Encoded]) -> Tensor:
        """A line for each label."""

        def of(windows: list[Window]) -> Tensor:
            with self._autocast():
                return task_logits(model, windows, self.cutter.pad_id)

        windows = [window for each in batch for window in each.windows]
        tokens = self.options.per_device_train_batch_size * TOKENS_FOR_AN_EXAMPLE
        parts = list(bounded(windows, lambda window: len(window.ids), len(windows), tokens))
        # One text can be longer than a whole step. Its parts are then computed again, and not all held.
        logits = (
            torch.cat([checkpoint(of, part, use_reentrant=False) for part in parts])
            if parts[1:]
            else of(windows)
        )
        if len(windows) == len(batch):
            return logits
        return torch.stack(
            [pooled(own, self.task.kind) for own in logits.split([len(x.windows) for x in batch])]
        )

    def _tuned(self, seed: int, is_trained: bool) -> Any:
        model, options = self._new_model(is_trained), self.options
        steps = steps_of(self._encoded, options.per_device_train_batch_size, options.num_train_epochs, seed)
        layer, body = last_layer(model)[1], set(model.base_model.parameters())
        if (
            self.task.kind == "multi_label" and layer.bias is not None
        ):  # or the first epochs learn that most are off
            layer.bias.data.copy_(torch.cat([each.targets for each in self._encoded]).mean(0).logit(1e-3))
        use_quick_dropout(model)
        width_scale = (BASE_WIDTH / max(96, shape_of(self.config).width)) ** 1.5
        learning_rate = options.learning_rate or BASE_LEARNING_RATE * width_scale
        groups = [
            {"params": [each for each in model.parameters() if (each in body) == is_body], "lr": own}
            for is_body, own in ((True, learning_rate), (False, HEAD_FACTOR * learning_rate))
        ]
        # A decoder's head has no bias to take the labels' mean, so its weights must learn that.
        offset = self.mean / self.scale if not self.classes and layer.bias is None else 0.0

        def loss(step: int) -> Tensor:
            return self._loss(
                self._logits(model, steps[step]) - offset, torch.cat([x.targets for x in steps[step]])
            )

        run_steps(
            model, loss, len(steps), torch.optim.AdamW(groups, weight_decay=0.01, fused=True), self.device
        )
        self._in_label_units(layer)
        return model

    def _features(self, encoder: Any, examples: Sequence[Example]) -> Tensor:
        def of(part: slice) -> Tensor:
            with self._autocast():
                return probing.vectors(encoder, self.cutter, [example.texts[part] for example in examples])

        if self.task.kind == "tagging" or len(examples[0].texts) == 1:
            return of(slice(None))
        return probing.pair_features(of(slice(1)), of(slice(1, 2)), is_ordered=bool(self.classes))

    def _probe(self, seed: int, is_trained: bool) -> list[Answer]:
        if not (features := self._frozen if is_trained else []):
            encoder = self._new_model(is_trained).eval()
            features += probing.standardised(
                *(self._features(encoder, x) for x in (self.task.train, self.task.held_out))
            )
        targets = self._targets(itertools.chain.from_iterable(example.labels for example in self.task.train))
        layer = probing.fitted_layer(
            features[0].to(self.device),
            len(self.classes) or 1,
            lambda outputs, rows: self._loss(outputs, targets[rows]),
            seed,
        )
        self._in_label_units(layer)
        logits = layer.cpu()(features[1]).split([len(example.labels) for example in self.task.held_out])
        return [answer_from([own], self.task.kind, self.classes) for own in logits]
