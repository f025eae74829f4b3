"""One export, top to bottom: read texts, write the graph, check it, and save what goes with it."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import cached_file

from mlm_recipe.config.command_options import ExportOptions
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.corpus.tokenization.vocabulary import ordinary_table
from mlm_recipe.export_texts import texts_to_check
from mlm_recipe.files import user_path
from mlm_recipe.finetune.predictor import Text
from mlm_recipe.finetune.rows import bounded
from mlm_recipe.finetune.task_models import kind_of, load_task_model
from mlm_recipe.finetune.windows import Window, WindowCutter, at_labels, padded_inputs
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import longest_sequence, shape_of
from mlm_recipe.models.embedder import Embedder
from mlm_recipe.models.pooling import new_pooling_files
from mlm_recipe.models.pretrained import published_task_record, stored_config
from mlm_recipe.models.saving import finish_stock_folder
from mlm_recipe.publishing.card import CARD_FILE, LOCAL_MODEL_LINE, hub_name
from mlm_recipe.publishing.onnx_check import Outputs, agreement, check_exact, milliseconds
from mlm_recipe.publishing.onnx_graph import Network, OnnxModel, quantise, write_graph
from mlm_recipe.publishing.report import TEMPLATES
from mlm_recipe.run_outputs import EXPORT_FILE, GRAPH_FILES, TASK_FILE
from mlm_recipe.storage.drafts import write_json

MOST_TOKENS, INT8_TEXTS, LONGEST_CHECKED = 32_768, 100, 2048
BATCH_SIZES, MOST_WINDOWS = (1, 5, 32), 4  # of one text


def export_onnx(name: str, options: ExportOptions, folder: Path) -> dict[str, Any]:
    """Into an empty folder, which the caller discards if this fails."""
    config, record = stored_config(name), published_task_record(name)
    if kind := kind_of(config):
        tokenizer, network = load_tokenizer(name, "clm"), Network(load_task_model(name, config), None)
        longest, files = record.get("max_seq_length") or longest_sequence(config, tokenizer), {}
    else:
        embedder = Embedder.load(name)
        tokenizer, network, longest = (
            embedder.tokenizer,
            Network(embedder.encoder, embedder),
            embedder.longest,
        )
        files = dict(embedder.pooler.files or new_pooling_files(shape_of(config).width, longest, False))
    cutter = WindowCutter(tokenizer, config, min(longest, LONGEST_CHECKED), kind == "tagging")
    texts = texts_to_check(name, options, record, tokenizer)
    results = _checked_graph(network, cutter, texts, options, folder)

    config.onnx_graph, config.architectures = results["graph"], [type(network.model).__name__]
    setattr(config, "transformers.js_config", {"dtype": "q8" if options.int8 else "fp32"})
    config.save_pretrained(folder)
    finish_stock_folder(folder, config, tokenizer)
    files |= {TASK_FILE: user_path(name, TASK_FILE).read_bytes()} if record else {}
    for file, content in (files | {CARD_FILE: _card(name, config, results, longest).encode()}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    written = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    write_json(folder / EXPORT_FILE, results | {"files": written})
    return results


def _checked_graph(
    network: Network, cutter: WindowCutter, texts: list[tuple[str, ...]], options: ExportOptions, folder: Path
) -> dict[str, Any]:
    """int8 is made from a graph that has passed in full precision, and takes its place."""
    config = network.model.config
    kind, read = kind_of(config), (Text(own).words() if cutter.is_tagging else own for own in texts)
    by_text = _affordable((list(itertools.islice(cutter(own), MOST_WINDOWS)) for own in read), options.int8)
    sample = [window for windows in by_text for window in windows]
    batches, probes = _batches(sample), _probes(cutter)
    inputs = partial(padded_inputs, model=network.model, pad_id=cutter.pad_id)

    def outputs(run: Callable[..., Outputs], batches: list[list[Window]]) -> Outputs:
        found = [_lines(run(**inputs(batch)), batch) for batch in batches]
        return {key: torch.cat([each[key] for each in found]) for key in found[0]}

    def costs(run: Callable[..., Outputs], size: int) -> dict[str, Any]:
        return {"megabytes": size / 1e6, "milliseconds": milliseconds(run, [inputs([x]) for x in sample])}

    log.info(f"Exporting, and checking the result on {len(by_text):,} texts.")
    original, on_probes = outputs(network, batches), outputs(network, probes)
    models = {"original": costs(network, sum(weight.nbytes for weight in network.parameters()))}
    (path := folder / (graph := GRAPH_FILES["fp32"])).parent.mkdir()
    write_graph(network, inputs(probes[1]), path)
    model = OnnxModel(folder, graph, config)
    check_exact(on_probes, outputs(model.outputs, probes))
    check_exact(original, exported := outputs(model.outputs, batches))
    models["fp32"] = costs(model.outputs, path.stat().st_size) | agreement(kind, original, exported)[0]
    if options.int8:
        quantise(path, folder / (graph := GRAPH_FILES["int8"]))
        path.unlink()
        model = OnnxModel(folder, graph, config)
        scores, trouble = agreement(kind, original, outputs(model.outputs, batches))
        if trouble:
            other = f", or check it on {'more of ' if options.files else ''}your own texts with --files"
            raise RecipeError(
                f"The int8 model disagrees with the original: {trouble}. Nothing was saved. Export it "
                f"without --int8{other}."
            )
        models["int8"] = costs(model.outputs, (folder / graph).stat().st_size) | scores
    results = {"task": kind or "vectors", "graph": graph, "outputs": model.output_names, "models": models}
    return results | {"texts": len(by_text), "batch_sizes": list(BATCH_SIZES), "longest": cutter.length}


def _affordable(texts: Iterator[list[Window]], is_int8: bool) -> list[list[Window]]:
    """Returns the windows of the first texts. int8 gets enough for its verdict, however long they are."""
    taken: list[list[Window]] = []
    tokens = 0
    for windows in texts:
        if tokens >= MOST_TOKENS:
            if not is_int8 or len(taken) >= INT8_TEXTS:
                break
            windows = windows[:1]
        taken.append(windows)
        tokens += sum(len(window.ids) for window in windows)
    return taken


def _batches(windows: Sequence[Window]) -> list[list[Window]]:
    """A share of the texts at each batch size, with lengths as they come."""
    return [
        batch
        for at, size in enumerate(BATCH_SIZES)
        for batch in bounded(windows[at :: len(BATCH_SIZES)], lambda each: len(each.ids), size, 1024)
    ]


def _probes(cutter: WindowCutter) -> list[list[Window]]:
    """Random tokens, since texts may all be short, and a trace may hold for its own shape alone."""
    rng, known = random.Random(0), ordinary_table(cutter.tokenizer).nonzero()[0].tolist()

    def probe(length: int) -> Window:
        tokens = rng.choices(known, k=min(length, cutter.single.room(cutter.length)))
        return Window(ids := [*cutter.single.start, *tokens, *cutter.single.end], len(ids) // 2)

    return [list(map(probe, own)) for own in ([1], [4, 2], [3, 200, 70], [cutter.length])]


def _lines(outputs: Outputs, windows: Sequence[Window]) -> Outputs:
    """Without padding, where anything may stand."""
    read = [each._replace(words=each.words or list(range(len(each.ids)))) for each in windows]
    return {key: at_labels(values, read) if values.ndim == 3 else values for key, values in outputs.items()}


def _card(name: str, config: Any, results: dict[str, Any], longest: int) -> str:
    """It keeps the original's licence."""
    kept = {}
    with suppress(OSError, ValueError):
        stated = ModelCard.load(
            Path(cached_file(str(user_path(name)), CARD_FILE) or ""), ignore_metadata_errors=True
        )
        kept = {key: stated.data.get(key) for key in ("language", "license", "license_name", "license_link")}
    pipelines = {"vectors": "feature-extraction", "tagging": "token-classification"}
    pipeline, origin = pipelines.get(results["task"], "text-classification"), hub_name(name)
    tags = ["mlm-recipe", config.model_type, "onnx", "transformers.js"]
    metadata = ModelCardData(tags=tags, pipeline_tag=pipeline, base_model=origin, **kept).to_yaml()
    return TEMPLATES.get_template("export_card.md").render(
        metadata=metadata, config=config, model_line=LOCAL_MODEL_LINE, results=results, longest=longest
    )
