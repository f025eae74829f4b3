"""`mlm-recipe preview`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.text import Text

from mlm_recipe.collation.collator import recipe_collator
from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.collation.run_data import RunData
from mlm_recipe.commands.terminal import printable
from mlm_recipe.config.command_options import PreviewOptions
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.request import CorpusRequest
from mlm_recipe.corpus.tokenization.vocabulary import special_ids
from mlm_recipe.evaluation.examples import spelt
from mlm_recipe.models.pretrained import pretrained_configs
from mlm_recipe.planning.planner import Workload, choose_open_keys, with_sequence_length
from mlm_recipe.planning.shapes import with_supported_packing
from mlm_recipe.training import devices

SEQUENCES_AT_ONCE = 256
STYLES = {
    "masked": "bold green",
    "random": "bold red",
    "kept": "bold blue",
    "next": "underline",
    "special": "dim",
}
FALSE_PAIR = {"nsp": "random second segment", "sop": "swapped"}


def preview(recipe: Recipe, options: PreviewOptions, as_json: bool) -> Iterator[str]:
    sequences, corpus = options.rows, CorpusRequest(recipe).prepare()
    data = RunData(corpus, with_supported_packing(recipe))
    workload = _workload(recipe, data)
    recipe = with_sequence_length(recipe, workload)
    data = data if recipe.max_seq_length in data.streams else RunData(corpus, recipe)
    if recipe.copy_share is None:  # it follows from the length of the run
        recipe = choose_open_keys(recipe, replace(workload, stream=data.streams[recipe.max_seq_length]))
    stream, collator = data.streams[recipe.phases[0][0]], recipe_collator(corpus.tokenizer, recipe)

    def first_sequences() -> Iterator[dict[str, Any]]:
        for start in range(0, sequences, SEQUENCES_AT_ONCE):
            stream.advance(positions := range(start, min(sequences, start + SEQUENCES_AT_ONCE)))
            batch = collator(stream.read(positions))
            batch = {name: batch[name] for name in batch if name not in ("sample_draws", "negative_ids")}
            names = ["pair_label" if name == "next_sentence_label" else name for name in batch]
            for values in zip(*(tensor.tolist() for tensor in batch.values()), strict=True):
                yield dict(zip(names, values, strict=True))

    if as_json:
        yield from map(json.dumps, first_sequences())
        return
    console = Console(highlight=False, file=sys.__stdout__)  # which it asks for its colours and width
    with console.capture() as shown:
        _show(list(first_sequences()), console, recipe, corpus.tokenizer)
    yield shown.get().rstrip("\n")


def _workload(recipe: Recipe, data: RunData) -> Workload:
    device = devices.device_type(recipe)
    hardware = devices.measure_hardware(device, devices.choose_precision(recipe.precision, device), 1)
    configs = pretrained_configs(recipe, name) if (name := recipe.model_name_or_path) else None
    return Workload(data.corpus.tokenizer, data.streams[recipe.max_seq_length], 0, hardware, configs)


def _show(shown: list[dict[str, Any]], console: Console, recipe: Recipe, tokenizer: Any) -> None:
    legend = [("⟦masked⟧", "masked"), ("⟦original→random⟧", "random"), ("⟦=kept⟧", "kept")]
    if recipe.objective == "clm":
        legend = [("each underlined token, from those before it in its document", "next")]
    console.print("Targets:", *(Text(label, STYLES[kind]) for label, kind in legend))
    if recipe.objective == "rtd":
        console.print("A generator fills these in. The model then judges every token that is not dimmed.")
    for number, sequence in enumerate(shown, start=1):
        title = f"Sequence {number}"
        if "pair_label" in sequence:
            title += f" ({FALSE_PAIR[recipe.pair_task] if sequence['pair_label'] else 'true pair'})"
        if (swapped := sequence.get("copy_labels", [UNSCORED]))[0] != UNSCORED:
            title += (
                f" (copies, swapped: {', '.join(f'{share:.0%}' for share in swapped if share != UNSCORED)})"
            )
        console.print(Text(f"\n{title}", "bold"), _coloured(sequence, tokenizer, recipe.objective), sep="\n")


def _coloured(sequence: dict[str, Any], tokenizer: Any, objective: str) -> Text:
    def word(index: int) -> str:
        return printable(spelt(index, tokenizer))

    special, words = set(special_ids(tokenizer)), []
    length = sum(document > 0 for document in sequence["document_ids"])
    for seen, label in zip(sequence["input_ids"][:length], sequence["labels"], strict=False):
        if label == UNSCORED:
            words.append(Text(word(seen), STYLES["special"] if seen in special else ""))
        elif objective == "clm":
            words.append(Text(word(seen), STYLES["next"]))
        elif seen == tokenizer.mask_token_id:
            words.append(Text(f"⟦{word(label)}⟧", STYLES["masked"]))
        elif seen == label:
            words.append(Text(f"⟦={word(label)}⟧", STYLES["kept"]))
        else:
            words.append(Text(f"⟦{word(label)}→{word(seen)}⟧", STYLES["random"]))
    if padding := len(sequence["input_ids"]) - length:
        words.append(Text(f"{tokenizer.pad_token} × {padding}", STYLES["special"]))
    return Text(" ").join(words)
