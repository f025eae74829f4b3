"""Fits an encoder to a labelled task: wholly, as a stock task model, or with a linear probe."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, set_seed

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.finetune import probing
from mlm_recipe.finetune.encoding import Encoded, batches, for_each_label, sequences_of, vectors
from mlm_recipe.finetune.fitting import fit
from mlm_recipe.finetune.loading import Example, Task
from mlm_recipe.finetune.task_models import decoded, last_layer, task_class, task_config, task_outputs
from mlm_recipe.machine import world_size
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.backbones import longest_sequence, shape_of
from mlm_recipe.models.kernels.pointwise import use_quick_dropout
from mlm_recipe.models.pretrained import load_stock, missing_heads, stored_config
from mlm_recipe.training import devices

BASE_LEARNING_RATE, BASE_WIDTH, HEAD_FACTOR = 4e-5, 768, 3
EPOCHS, FEWEST_STEPS, MOST_EPOCHS = 3, 400, 20  # a small task needs more epochs than a large one


class Fit(NamedTuple):
    guesses: list[list[Any]]  # for each held-out example, one for each of its labels
    outputs: Tensor  # the logits or values behind them
    model: Any  # a probe has none


class TaskFitter:
    """One model and one task."""

    def __init__(self, name: str, task: Task, options: FinetuneOptions) -> None:
        self.name, self.task, self.options, self.classes = name, task, options, task.classes
        self.config = stored_config(name)
        self.tokenizer = load_tokenizer(name, "clm")  # which asks for no mask token
        self.pad_id = self.tokenizer.pad_token_id
        self.device = devices.device_type(Recipe(trainer_options={"use_cpu": options.use_cpu}))
        self.is_mixed = devices.choose_precision(options.precision, self.device) == "bf16"
        self.trained, missing = load_stock(AutoModel, name, self.config)
        missing_heads(name, self.trained, missing)
        self.task_class = task_class(task.kind, self.config) if options.mode == "full" else None
        self.length = min(options.max_seq_length, longest_sequence(self.config, self.tokenizer))
        labels = [label for example in task.train for label in example.labels]
        if task.kind == "multi_label":
            flags = [[name in several for name in self.classes] for several in labels]
            self.targets = torch.tensor(flags, dtype=torch.float32, device=self.device)
        elif self.classes:
            numbers = {label: number for number, label in enumerate(self.classes)}
            self.targets = torch.tensor([numbers[label] for label in labels], device=self.device)
        else:
            self.mean, self.scale = statistics.fmean(labels), statistics.pstdev(labels) or 1.0
            self.targets = (torch.tensor(labels, device=self.device) - self.mean) / self.scale
        self._frozen: list[Tensor] = []  # the trained encoder's features, which no seed changes

    def score(self, seed: int) -> dict[str, float]:
        return self._scores(self.fit(seed).guesses)

    def fit(self, seed: int, is_trained: bool = True) -> Fit:
        """Fits a copy of the encoder, and labels each held-out example."""
        model = None
        if self.options.mode == "probe":
            outputs = self._probe(seed, is_trained)
        else:
            model = self._tuned(seed, is_trained).eval()
            # In full precision, as a pipeline will run it.
            outputs = for_each_label(
                lambda batch: task_outputs(model, batch, self.pad_id), self._sequences(self.task.held_out)
            )
        if not outputs.isfinite().all():
            raise RecipeError("Fine-tuning diverged. Lower --learning_rate.")
        return Fit(self.task.by_example(decoded(outputs, self.task.kind, self.classes)), outputs, model)

    def majority(self) -> dict[str, float]:
        """The commonest training label, or their mean, for every example."""
        labels = Counter(label for example in self.task.train for label in example.labels)
        guess = labels.most_common(1)[0][0] if self.classes else self.mean
        return self._scores(self.task.by_example(itertools.repeat(guess)))

    def _scores(self, guesses: list[list[Any]]) -> dict[str, float]:
        from mlm_recipe.finetune.metrics import task_scores  # it needs `evaluate` and `datasets`

        return task_scores(self.task.kind, guesses, [example.labels for example in self.task.held_out])

    def _sequences(self, examples: Sequence[Example], part: slice = slice(None)) -> list[Encoded]:
        texts = [example.texts[part] for example in examples]
        return sequences_of(texts, self.task.kind, self.tokenizer, self.config, self.length)

    def _autocast(self) -> Any:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.is_mixed)

    def _loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.task.kind == "multi_label":
            return nn.functional.binary_cross_entropy_with_logits(outputs, self.targets[labels])
        if self.classes:
            return nn.functional.cross_entropy(outputs, self.targets[labels])
        return nn.functional.mse_loss(outputs[:, 0], self.targets[labels])

    @torch.no_grad()
    def _in_label_units(self, layer: nn.Linear) -> None:
        """A regression learns standardised labels, and a stock pipeline would not undo that."""
        if self.task.kind == "regression":
            layer.weight *= self.scale
            if layer.bias is not None:
                layer.bias.mul_(self.scale).add_(self.mean)

    @torch.no_grad()
    def _new_model(self, is_trained: bool) -> Any:
        assert self.task_class is not None
        config = task_config(self.config, self.task.kind, self.classes, self.pad_id)
        if is_trained:
            model, missing = load_stock(self.task_class, self.name, config, ignore_mismatched_sizes=True)
            name, layer = last_layer(model)
            if f"{name}.weight" not in missing:  # it was fitted to other labels
                layer.reset_parameters()
        else:
            model = self.task_class.from_config(config, dtype=torch.float32)
        model.to(self.device)
        if self.task.kind == "multi_label" and (bias := last_layer(model)[1].bias) is not None:
            bias.copy_(self.targets.mean(0).logit(1e-3))  # or the first epochs only learn that most are off
        use_quick_dropout(model)
        return model

    def _steps(self, seed: int) -> list[list[Encoded]]:
        sequences, size = self._sequences(self.task.train), self.options.per_device_train_batch_size
        in_an_epoch, generator = math.ceil(len(sequences) / size), torch.Generator().manual_seed(seed)
        usual = min(MOST_EPOCHS, max(EPOCHS, FEWEST_STEPS * world_size() / in_an_epoch))
        epochs = self.options.num_train_epochs or usual
        found = [batch for _ in range(math.ceil(epochs)) for batch in batches(sequences, size, generator)]
        return found[: math.ceil(epochs * in_an_epoch)]

    def _tuned(self, seed: int, is_trained: bool) -> Any:
        set_seed(seed)
        model, steps = self._new_model(is_trained), self._steps(seed)
        layer, body = last_layer(model)[1], set(model.base_model.parameters())
        width_scale = (BASE_WIDTH / max(96, shape_of(self.config).width)) ** 1.5
        rate = self.options.learning_rate or BASE_LEARNING_RATE * width_scale
        groups = [
            {"params": [each for each in model.parameters() if (each in body) == is_body], "lr": own}
            for is_body, own in ((True, rate), (False, HEAD_FACTOR * rate))
        ]
        # A decoder's head has no bias to take the labels' mean, so its weights must learn that.
        offset = self.mean / self.scale if not self.classes and layer.bias is None else 0.0

        def loss(step: int) -> Tensor:
            with self._autocast():
                outputs, labels = task_outputs(model, steps[step], self.pad_id)
            return self._loss(outputs - offset, labels)

        fit(model, loss, len(steps), torch.optim.AdamW(groups, weight_decay=0.01, fused=True), self.device)
        self._in_label_units(layer)
        return model

    def _features(self, encoder: Any, examples: Sequence[Example]) -> Tensor:
        def of(part: slice) -> Tensor:
            with self._autocast():
                return for_each_label(
                    lambda batch: vectors(encoder, batch, self.pad_id), self._sequences(examples, part)
                )

        if self.task.kind == "tagging" or len(examples[0].texts) == 1:
            return of(slice(None))
        return probing.pair_features(of(slice(1)), of(slice(1, 2)), is_ordered=bool(self.classes))

    def _probe(self, seed: int, is_trained: bool) -> Tensor:
        def features(encoder: Any) -> list[Tensor]:
            sides = self.task.train, self.task.held_out
            return probing.standardised(*(self._features(encoder.to(self.device).eval(), x) for x in sides))

        if is_trained:
            train, held_out = self._frozen = self._frozen or features(self.trained)
        else:
            set_seed(seed)
            train, held_out = features(AutoModel.from_config(self.config, dtype=torch.float32))
        layer = probing.fitted_layer(train, len(self.classes) or 1, self._loss, seed)
        self._in_label_units(layer)
        return layer(held_out)
