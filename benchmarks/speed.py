"""Tokens a second and memory, where the model and its result stay the same."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import BertTokenizer, DataCollatorForLanguageModeling, TrainerCallback

from benchmarks.harness import Bench, compared
from mlm_recipe.collation.masking import Masker
from mlm_recipe.collation.run_data import Feed
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.config.recipe import SCHEMES
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.pretrain import Run
from mlm_recipe.training.devices import keep_freed_memory

Row = dict[str, Any]
BERT_VOCABULARY = 30_522


def same_model(bench: Bench) -> Iterator[Row]:
    """Stock BERT, with its dropout, AdamW and the exact softmax on both sides."""
    vocabulary = load_tokenizer(bench.wikipedia["tokenizer_name"]).get_vocab()
    vocabulary |= {f"[unused{index}]": index for index in range(len(vocabulary), BERT_VOCABULARY)}
    tokenizer = bench.work / "wordpiece-30522"
    BertTokenizer(vocab=vocabulary).save_pretrained(tokenizer)
    corpus = bench.wikipedia | {"tokenizer_name": tokenizer}
    # Both caches are filled first, so that tokenising is in neither side's peak memory.
    CorpusRequest(load_recipe(**corpus)).prepare()
    bench.stock("warm-up", seconds=0.1, tokenizer=tokenizer, batch=1)
    for layers, width, rows, seconds in ((4, 256, 64, 30), (12, 768, 16, 45)):
        name = f"bert-{layers}x{width}"
        stock = bench.stock(
            f"stock-{name}", seconds=seconds, tokenizer=tokenizer, layers=layers, hidden=width, batch=rows
        )
        shape: dict[str, float] = {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": width // 64,
        }
        shape |= {"intermediate_size": 4 * width, "initializer_range": 0.02}
        dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
        ours = bench.product(
            name,
            **corpus,
            model_type="bert",
            model_config=shape | dropout,
            attention_init="stock",
            embedding_init="stock",
            optim="adamw_torch_fused",
            mlm_probability=0.15,
            mask_replace_prob=0.8,
            softmax_candidates=0,
            global_batch_size=rows,
            max_seconds=seconds,
            max_eval_samples=8,
            eval_strategy="no",
            save_strategy="no",
        )
        model = f"BERT {layers} × {width}, {rows} rows"
        for measure, key in (("tokens/s", "tokens_per_second"), ("peak host MB", "peak_megabytes")):
            yield compared(f"{model}: {measure}", stock[key], ours[key])


def _median_seconds(action: Callable[[int], Any], repeats: int) -> float:
    times = []
    for turn in range(repeats):
        started = time.perf_counter()
        action(turn)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def collating(bench: Bench) -> Iterator[Row]:
    keep_freed_memory()  # as in a run; here both sides gain from it
    for scheme in SCHEMES:
        yield _collating(bench, scheme, rows=64, length=512)


def _collating(bench: Bench, scheme: str, rows: int, length: int) -> Row:
    """Ours also reads and packs its rows. The stock one is handed lists, as a data set hands them."""
    recipe = load_recipe(**bench.wikipedia, max_seq_length=length, mlm_probability=0.15, masking=scheme)
    corpus = CorpusRequest(recipe).prepare()
    tokenizer, by_word = corpus.tokenizer, scheme != "token"
    stream = Feed(corpus, recipe).streams[length]
    masker = Masker.from_recipe(tokenizer, recipe)
    examples = [{"input_ids": ids} for ids in stream.read(range(rows)).input_ids.tolist()]
    if by_word:  # the nearest stock mode, which finds words by their offsets
        texts = tokenizer.batch_decode([example["input_ids"][1:-1] for example in examples])
        settings = {"padding": "max_length", "truncation": True, "max_length": length}
        encoded = tokenizer(texts, return_offsets_mapping=True, **settings)
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        examples = [{"input_ids": ids, "offset_mapping": offsets} for ids, offsets in pairs]
    shares = {"mask_replace_prob": 1.0, "random_replace_prob": 0.0} if by_word else {}
    stock = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=by_word, **shares)
    stock_seconds = _median_seconds(lambda _: stock(examples), 30)
    our_seconds = _median_seconds(
        lambda turn: masker.batch(stream.read(range(turn * rows, (turn + 1) * rows))), 300
    )
    measure = f"Collating {rows} × {length}, {scheme}: tokens/s"
    return compared(measure, rows * length / stock_seconds, rows * length / our_seconds)


class BareLoop(TrainerCallback):
    """Between stretches of real training, times the same steps with no Trainer and the batches at hand.

    Taking turns cancels the drift of a shared machine's speed.
    """

    STRETCH = 50

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.started = trainer, 0.0
        self.real: list[float] = []
        self.bare: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.STRETCH:
            return
        real = self._now() - self.started
        trainer, model, optimizer = self.trainer, self.trainer.model, self.trainer.optimizer.optimizer
        lessons = [trainer.budget.lesson(state.global_step + turn) for turn in range(self.STRETCH)]
        batches = [trainer.train_dataset[lesson, 0] for lesson in lessons]
        for batch in batches:
            trainer._get_num_items_in_batch([batch], args.device)
        batches = [trainer._prepare_inputs(batch) for batch in batches]
        parameters, started = list(model.parameters()), self._now()
        for batch in batches:
            model(**batch)["loss"].backward()
            torch.nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
        if self.started:  # the first stretch warms up
            self.real.append(real)
            self.bare.append(self._now() - started)
        self.started = self._now()

    def _now(self) -> float:
        if self.trainer.args.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def overhead(bench: Bench) -> Iterator[Row]:
    shape = {"num_hidden_layers": 2, "hidden_size": 128}
    recipe = load_recipe(
        "fast",
        **bench.wikipedia,
        model_config=shape,
        softmax_candidates=512,
        global_batch_size=16,
        max_steps=400,
        eval_strategy="no",
        max_eval_samples=8,
        output_dir=bench.work / "overhead",
    )
    with Run(recipe) as run:
        trainer = run.set_up(run.request.prepare())
        trainer.add_callback(loop := BareLoop(trainer))
        trainer.train()
    bare, real = (1000 * statistics.median(times) / loop.STRETCH for times in (loop.bare, loop.real))
    yield compared("A step of fast 2 × 128, against a bare loop: ms", bare, real)
