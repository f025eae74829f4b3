"""A task model's folder: its stock files, held-out predictions, scores and card."""

import copy
import json
from pathlib import Path
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.corpus.tokenization.tokenizer import as_text
from mlm_recipe.files import filling, read_json, write_json, write_text
from mlm_recipe.finetune.card import render_task_card, render_task_report
from mlm_recipe.finetune.fitter import Fit, TaskFitter
from mlm_recipe.finetune.outputs import json_lines
from mlm_recipe.finetune.predictor import Text, answer_fields
from mlm_recipe.messages import log
from mlm_recipe.migrate import TASK_VERSION
from mlm_recipe.models.portability import version_4_trouble
from mlm_recipe.models.saving import finish_stock_folder
from mlm_recipe.publishing.report import REPORT_FILE
from mlm_recipe.run_outputs import TASK_FILE, task_record

PREDICTIONS_FILE, CARD_FILE = "predictions.jsonl", "README.md"


def save_task_model(folder: Path, fitter: TaskFitter, fit: Fit) -> None:
    """It is unfinished until `describe_task_model` adds its scores."""
    task, tokenizer, copies = fitter.task, copy.deepcopy(fitter.tokenizer), set(fitter.task.copies)
    tokenizer.model_max_length, tokenizer.padding_side = (
        max(tokenizer.model_max_length, fitter.length),
        "right",
    )
    tokenizer.init_kwargs |= as_text(tokenizer)  # as in training
    vars(tokenizer).update(as_text(tokenizer))
    is_tagging = task.kind == "tagging"
    rows = (
        answer_fields(
            Text.of_words(texts) if is_tagging else Text(texts),
            answer,
            task.kind,
            task.classes,
            task.metric == "entity_f1",
        )
        | {"label": labels if is_tagging else labels[0]}
        | ({"tag_scores": [round(score, 4) for score in answer.scores]} if is_tagging else {})
        | ({"is_copy": True} if at in copies else {})
        for at, ((texts, labels), answer) in enumerate(zip(task.held_out, fit.answers, strict=True))
    )
    with filling(folder) as draft:
        fit.model.save_pretrained(draft)
        finish_stock_folder(draft, fit.model.config, tokenizer)
        with (draft / PREDICTIONS_FILE).open("w", encoding="utf-8") as file:
            file.writelines(json_lines(rows))
        for name in {path.name for path in folder.iterdir()} & set(task_record(folder).get("files", ())):
            (folder / name).unlink()  # of a stopped run, perhaps with another tokenizer
        record = {
            "format_version": TASK_VERSION,
            "text_columns": task.columns,
            "max_seq_length": fitter.length,
        }
        # First, so that whatever a crash leaves is known for ours.
        write_json(
            folder / TASK_FILE, record | fit.facts | {"files": sorted(path.name for path in draft.iterdir())}
        )


def describe_task_model(
    folder: Path, encoder: str, results: dict[str, Any], options: FinetuneOptions
) -> None:
    """Once the controls have been scored too."""
    record = task_record(folder) | {key: value for key, value in results.items() if key != "output_dir"}
    write_text(folder / CARD_FILE, render_task_card(folder, encoder, record, options))
    rows = list(map(json.loads, (folder / PREDICTIONS_FILE).read_bytes().splitlines()))
    write_text(folder / REPORT_FILE, render_task_report(folder.resolve().name, record, rows))
    write_json(folder / TASK_FILE, record)
    if trouble := version_4_trouble(read_json(folder / "config.json")):
        log.warning(trouble)
