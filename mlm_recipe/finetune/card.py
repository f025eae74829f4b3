"""A task model's card."""

from pathlib import Path
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.evaluation.summaries import with_deviation
from mlm_recipe.files import read_json, user_path
from mlm_recipe.finetune.tags import is_bio
from mlm_recipe.finetune.verdict import task_notes, task_verdict
from mlm_recipe.finetune.windows import overlap
from mlm_recipe.publishing.card import card_facts, card_title, hub_name, model_index
from mlm_recipe.publishing.record import RunRecord
from mlm_recipe.publishing.report import TEMPLATES
from mlm_recipe.run_outputs import METRICS_FILE

PURPOSES = {
    "classification": "classification",
    "multi_label": "classification with several labels a text",
    "regression": "regression",
    "tagging": "tagging words",
}


def render_task_card(folder: Path, encoder: str, results: dict[str, Any], options: FinetuneOptions) -> str:
    source = user_path(encoder)
    run = RunRecord.read(source) if (source / METRICS_FILE).is_file() else None
    title, base_model = card_title(folder.resolve().name), hub_name(encoder)
    task = "token-classification" if results["task"] == "tagging" else "text-classification"
    metadata = model_index(title, task, hub_name(options.dataset_name), results["saved"])
    language = options.language or (run.recipe.get("language") if run else None)
    columns = {"This model": {key: f"{value:.3f}" for key, value in results["saved"].items()}}
    for side, name in (("model", "Over seeds"), ("baseline", "Baseline"), ("untrained", "Untrained")):
        if side in results:
            columns[name] = {key: with_deviation(value) for key, value in results[side].items()}
    columns["TF-IDF"] = {key: f"{value:.3f}" for key, value in results["tfidf"].items()}
    return TEMPLATES.get_template("task_card.md").render(
        **card_facts(folder, metadata | {"base_model": base_model}, language, options.license),
        title=title,
        base_model=base_model,
        purpose=PURPOSES[results["task"]],
        warnings=run.findings.get("warnings", ()) if run else (),
        results=results,
        columns=columns,
        verdict=task_verdict(results),
        notes=list(task_notes(results)),
        overlap=overlap(results["max_seq_length"]),
        has_offsets="tokenizer.json" in results["files"],
        is_bio=is_bio(read_json(folder / "config.json")["label2id"]),
    )
