"""Fits an encoder to a labelled task, wholly or with a linear probe, and scores it beside two controls."""

import copy
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import AutoModel, set_seed

from mlm_recipe.config.command_options import FinetuneOptions
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.evaluation.summaries import summarised
from mlm_recipe.evaluation.tasks.encoding import Encoded, batches, text_sequences, vectors, word_sequences
from mlm_recipe.evaluation.tasks.fitting import fit
from mlm_recipe.evaluation.tasks.loading import Example, Task
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import is_causal, longest_sequence, shape_of
from mlm_recipe.models.dropout import use_quick_dropout
from mlm_recipe.models.pretrained import load_stock, missing_heads, stored_config
from mlm_recipe.training import devices

BASE_LEARNING_RATE, BASE_WIDTH, HEAD_LEARNING_RATE = 4e-5, 768, 1e-3
PROBE_STEPS, PROBE_BATCH, PROBE_LEARNING_RATE, PROBE_DECAY = 1000, 256, 3e-3, 0.1


class TaskFitter:
    """One model and one task. All models get the same head and pooling, so that they compare."""

    def __init__(self, name: str, task: Task, options: FinetuneOptions) -> None:
        self.task, self.options, self.classes = task, options, task.classes
        self.config = stored_config(name)
        self.tokenizer = load_tokenizer(name, "clm")  # which asks for no mask token
        self.device = devices.device_type(Recipe(trainer_options={"use_cpu": options.use_cpu}))
        self.is_mixed = devices.choose_precision(options.precision, self.device) == "bf16"
        self.trained, missing = load_stock(AutoModel, name, self.config)
        missing_heads(name, self.trained, missing)
        self.length = min(options.max_seq_length, longest_sequence(self.config, self.tokenizer))
        labels = [label for example in task.train for label in example.labels]
        if self.classes:
            numbers = {label: number for number, label in enumerate(self.classes)}
            self.targets = torch.tensor([numbers[label] for label in labels], device=self.device)
        else:
            self.mean, self.scale = statistics.fmean(labels), statistics.pstdev(labels) or 1.0
            self.targets = (torch.tensor(labels, device=self.device) - self.mean) / self.scale
        self._frozen: tuple[Any, list[Tensor]] = (None, [])

    def score(self, seed: int, is_trained: bool = True) -> dict[str, float]:
        set_seed(seed)
        encoder = self.trained if is_trained else AutoModel.from_config(self.config, dtype=torch.float32)
        generator = torch.Generator().manual_seed(seed)
        outputs = (
            self._probe(encoder, generator)
            if self.options.mode == "probe"
            else self._tune(encoder, generator)
        )
        if not outputs.isfinite().all():
            raise RecipeError("Fine-tuning diverged. Lower --learning_rate.")
        if self.classes:
            return self._scores([self.classes[number] for number in outputs.argmax(1).tolist()])
        return self._scores((outputs[:, 0] * self.scale + self.mean).tolist())

    def majority(self) -> dict[str, float]:
        """The commonest training label, or their mean, for every example."""
        labels = Counter(label for example in self.task.train for label in example.labels)
        guess = labels.most_common(1)[0][0] if self.classes else self.mean
        return self._scores([guess] * sum(len(example.labels) for example in self.task.held_out))

    def _scores(self, guesses: list[Any]) -> dict[str, float]:
        from mlm_recipe.evaluation.tasks.metrics import task_scores  # it needs `evaluate` and `datasets`

        flat, references = iter(guesses), [example.labels for example in self.task.held_out]
        return task_scores(
            self.task.kind,
            [list(itertools.islice(flat, len(sequence))) for sequence in references],
            references,
        )

    def _sequences(self, examples: Sequence[Example]) -> list[Encoded]:
        if self.task.kind == "tagging":
            return list(word_sequences(examples, self.tokenizer, self.length, is_causal(self.config)))
        return text_sequences([example.texts for example in examples], self.tokenizer, self.length)

    def _vectors(self, encoder: Any, batch: list[Encoded]) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.is_mixed):
            return vectors(encoder, batch, self.tokenizer.pad_token_id)

    @torch.no_grad()
    def _all_vectors(self, encoder: Any, sequences: list[Encoded]) -> Tensor:
        encoder.to(self.device).eval()
        parts = batches(sequences, 2 * self.options.per_device_train_batch_size)
        found, labels = zip(
            *(
                self._vectors(encoder, part)
                for part in tqdm(parts, "Encoding", leave=False, disable=None, delay=1)
            ),
            strict=True,
        )
        return torch.cat(found)[torch.cat(labels).argsort()]

    def _loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.classes:
            return nn.functional.cross_entropy(outputs, self.targets[labels])
        return nn.functional.mse_loss(outputs[:, 0], self.targets[labels])

    def _head(self, width: int) -> nn.Linear:
        return nn.Linear(width, len(self.classes) or 1, device=self.device)

    def _tune(self, encoder: Any, generator: torch.Generator) -> Tensor:
        options, sequences = self.options, self._sequences(self.task.train)
        encoder = copy.deepcopy(encoder).to(self.device)
        use_quick_dropout(encoder)
        head = self._head(self._all_vectors(encoder, sequences[:1]).shape[1])
        width_scale = (BASE_WIDTH / max(96, shape_of(self.config).width)) ** 1.5
        groups = [
            {"params": encoder.parameters(), "lr": options.learning_rate or BASE_LEARNING_RATE * width_scale},
            {"params": head.parameters(), "lr": HEAD_LEARNING_RATE},
        ]
        epochs = [
            batches(sequences, options.per_device_train_batch_size, generator)
            for _ in range(math.ceil(options.num_train_epochs))
        ]
        steps = list(itertools.chain(*epochs))[: math.ceil(options.num_train_epochs * len(epochs[0]))]

        def loss(step: int) -> Tensor:
            found, labels = self._vectors(encoder, steps[step])
            return self._loss(head(found), labels)

        optimizer = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
        fit([encoder, head], loss, len(steps), optimizer, self.device, warmup_steps=len(steps) // 10)
        return head(self._all_vectors(encoder, self._sequences(self.task.held_out))).detach()

    def _features(self, encoder: Any, examples: Sequence[Example]) -> Tensor:
        if self.task.kind == "tagging" or len(examples[0].texts) == 1:
            return self._all_vectors(encoder, self._sequences(examples))
        # A frozen encoder has not learned to compare two texts in a sequence, so the features do that.
        first, second = (
            self._all_vectors(
                encoder, text_sequences([(each.texts[n],) for each in examples], self.tokenizer, self.length)
            )
            for n in (0, 1)
        )
        return torch.cat(
            [(first - second).abs(), first * second, *([first, second] if self.classes else [])], 1
        )

    def _probe(self, encoder: Any, generator: torch.Generator) -> Tensor:
        if self._frozen[0] is not encoder:
            sides = [self._features(encoder, examples) for examples in (self.task.train, self.task.held_out)]
            deviation, mean = torch.std_mean(sides[0], dim=0, correction=0)
            self._frozen = encoder, [(side - mean) / (deviation + 1e-6) for side in sides]
        train, held_out = self._frozen[1]
        head = self._head(train.shape[1])
        nn.init.zeros_(head.weight)
        learning_rate = PROBE_LEARNING_RATE * min(1.0, (128 / train.shape[1]) ** 0.5)
        optimizer = torch.optim.AdamW(head.parameters(), learning_rate, weight_decay=PROBE_DECAY, fused=True)
        steps = torch.randint(len(train), (PROBE_STEPS, PROBE_BATCH), generator=generator)

        def loss(step: int) -> Tensor:
            return self._loss(head(train[steps[step]]), steps[step])

        fit([head], loss, PROBE_STEPS, optimizer, self.device, max_grad_norm=0)
        return head(held_out).detach()


def finetune_scores(name: str, task: Task, options: FinetuneOptions) -> dict[str, Any]:
    fitter = TaskFitter(name, task, options)
    majority = fitter.majority()
    results: dict[str, Any] = {"task": task.kind, "mode": options.mode, "metric": next(iter(majority))}
    results |= {"train_examples": len(task.train), "eval_examples": len(task.held_out), "majority": majority}
    for side in ("model", "untrained")[: 1 + options.controls]:
        runs = []
        for seed in range(options.seed, options.seed + options.seeds):
            runs.append(fitter.score(seed, is_trained=side == "model"))
            log.info(
                f"{side.capitalize()}, seed {seed}: {results['metric']} {runs[-1][results['metric']]:.3f}"
            )
        results[side] = {metric: summarised([run[metric] for run in runs]) for metric in majority}
    return results
