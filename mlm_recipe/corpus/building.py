"""Fills a corpus's folder. Each step saves what it has done, so that an interrupted build goes on."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlm_recipe.corpus import statistics as text_statistics
from mlm_recipe.corpus.inspecting import inspect_text
from mlm_recipe.corpus.prepared import (
    COUNTS_FILE,
    HASHES_FILE,
    HELD_OUT_FILE,
    STATISTICS_FILE,
)
from mlm_recipe.corpus.reading import Sources, read_and_split
from mlm_recipe.corpus.sampling import held_out_sample
from mlm_recipe.corpus.shards import Shard
from mlm_recipe.corpus.splitting import CorpusSplit, held_out_hashes
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.encoding import DocumentEncoder
from mlm_recipe.corpus.tokenization.tokenizer import id_count
from mlm_recipe.corpus.workers import Processes, in_workers
from mlm_recipe.corpus.writing import SIDES, ShardEncoder, StoreWriter, store_folder
from mlm_recipe.files import atomic_folder, read_json, wait_until_visible, write_json, write_text, writing
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.migrate import CORPUS_VERSION

SCRATCH_FOLDER = "shards"


class CorpusBuilder:
    def __init__(self, draft: Path, sources: Sources, group: Processes, workers: int) -> None:
        self.draft, self.sources, self.group, self.workers = draft, sources, group, workers
        self.scratch = draft / SCRATCH_FOLDER
        self.read_file = self.scratch / "read.json"  # there once all that needs the text itself is done

    def build(
        self, make_tokenizer: Callable[[Sequence[CorpusSplit]], Any], load_tokenizer: Callable[[Path], Any]
    ) -> None:
        """Every process calls this."""
        group = self.group
        if not group.first(self.read_file.exists):
            corpus_splits = read_and_split(self.sources, self.scratch, group, self.workers)
            group.first(lambda: self._record_reading(corpus_splits, make_tokenizer, load_tokenizer))
        group.each(lambda: wait_until_visible(self.read_file))
        tokenizer = group.each(lambda: load_tokenizer(self.draft))
        id_type, texts = "<u2" if id_count(tokenizer) <= 2**16 else "<u4", read_json(self.read_file)
        shards = [
            (number, Shard(self.scratch / name)) for number, x in enumerate(texts) for name in x["shards"]
        ]
        jobs = [(shard, texts[number]["language"]) for number, shard in shards]
        left = group.first(
            lambda: [number for number, job in enumerate(jobs) if not job[0].file("tokens").exists()]
        )
        if len(left) < len(jobs):
            log.info(f"An interrupted build had tokenised {len(jobs) - len(left):,} of {len(jobs):,} shards.")
        mine, encode = (
            [jobs[n] for n in left[group.rank :: group.size]],
            ShardEncoder(DocumentEncoder(tokenizer), id_type),
        )
        group.each(lambda: in_workers(encode, mine, min(self.workers, len(mine) - 1), "Tokenising"))
        group.first(lambda: self._finish(shards, texts, tokenizer, id_type))

    def _record_reading(
        self, corpus_splits: Sequence[CorpusSplit], make_tokenizer: Any, load_tokenizer: Any
    ) -> None:
        if not (self.draft / "tokenizer").exists():
            tokenizer = make_tokenizer(corpus_splits)
            with writing(self.draft), atomic_folder(self.draft / "tokenizer") as place:
                tokenizer.save_pretrained(place)
        tokenizer, texts = load_tokenizer(self.draft), []
        for number, corpus_split in enumerate(corpus_splits):
            shards = [each for source in corpus_split.sources for each in source.by_shard()]
            for shard, splits in shards:
                shard.save_arrays("splits", {"splits": splits})
            (folder := self.draft / str(number)).mkdir(exist_ok=True)
            write_text(
                folder / HELD_OUT_FILE, json.dumps([*held_out_sample(corpus_split)], ensure_ascii=False)
            )
            source = corpus_split.sources[0].source
            texts.append(
                {
                    "shards": [shard.stem.relative_to(self.scratch).as_posix() for shard, _ in shards],
                    "name": corpus_split.train and source.name,
                    "language": source.recipe.language,
                    "kept": corpus_split.kept,
                    "stats": inspect_text(corpus_split, tokenizer),
                }
            )
        np.save(self.draft / HASHES_FILE, held_out_hashes(corpus_splits))
        write_json(self.read_file, texts)

    def _finish(
        self, shards: list[tuple[int, Shard]], texts: list[Any], tokenizer: Any, id_type: str
    ) -> None:
        for _, shard in shards:
            wait_until_visible(shard.file("tokens"))
        with StoreWriter(self.draft, self.scratch / "journal.json", len(texts), id_type) as writer:
            stats = {
                "format_version": CORPUS_VERSION,
                "id_type": id_type,
                "token_digest": writer.write(shards),
            }
        measured = [self._measure(number, text, id_type, tokenizer) for number, text in enumerate(texts)]
        write_json(self.draft / STATISTICS_FILE, stats | {"texts": measured})

    def _measure(self, number: int, text: dict[str, Any], id_type: str, tokenizer: Any) -> dict[str, Any]:
        unknown = tokenizer.unk_token_id
        train, held_out = (TokenStore.open(store_folder(self.draft, number, side), id_type) for side in SIDES)
        counts = text_statistics.count_tokens(train, id_count(tokenizer))
        if text["name"] and counts.sum() == (0 if unknown is None else counts[unknown]):
            raise RecipeError(
                f"No text was found in {text['name']} that the tokenizer knows. Use another tokenizer, or "
                "train one with --tokenizer_type bpe and no tokenizer_name."
            )
        np.save(self.draft / str(number) / COUNTS_FILE, counts)
        stats = text_statistics.measure(train, held_out, unknown) | text["stats"]
        if empty := text["kept"] - stats["documents"]:
            stats["notes"].append(f"Documents skipped because they gave no token: {empty:,}.")
        return stats
