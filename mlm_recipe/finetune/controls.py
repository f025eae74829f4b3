"""Scores an encoder on a task beside its controls, and beside any model that it should beat."""

from collections.abc import Callable
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.evaluation.summaries import summarised
from mlm_recipe.finetune.analysis import Guesses, by_class, confusions, paired_gain
from mlm_recipe.finetune.finetuning import Fit, TaskFitter
from mlm_recipe.finetune.linear_control import linear_guesses
from mlm_recipe.finetune.loading import Task
from mlm_recipe.finetune.metrics import task_scores
from mlm_recipe.messages import log


def finetune_scores(
    name: str, task: Task, options: FinetuneOptions, save: Callable[[TaskFitter, Fit], None]
) -> dict[str, Any]:
    """The first seed's model is the one to `save`. Choosing the best would flatter its score."""
    fitters = {"model": TaskFitter(name, task, options)}
    if options.baseline:  # loaded now, so that a wrong name costs no training
        fitters["baseline"] = TaskFitter(options.baseline, task, options)
    if options.controls:
        fitters["untrained"] = fitters["model"]
    majority, right = fitters["model"].majority(), [example.labels for example in task.held_out]
    metric = next(iter(majority))
    results: dict[str, Any] = {"task": task.kind, "mode": options.mode, "metric": metric}
    results |= {"train_examples": len(task.train), "eval_examples": len(task.held_out), "majority": majority}

    linear = task.by_example(linear_guesses(task))
    results["tfidf"] = task_scores(task.kind, linear, right)
    log.info(f"TF-IDF: {metric} {results['tfidf'][metric]:.3f}")
    runs: dict[str, list[Guesses]] = {side: [] for side in fitters}
    for side, fitter in fitters.items():
        scores = []
        for seed in range(options.seed, options.seed + options.seeds):
            fit = fitter.fit(seed, is_trained=side != "untrained")
            runs[side].append(fit.guesses)
            scores.append(task_scores(task.kind, fit.guesses, right))
            if options.output_dir and (side, seed) == ("model", options.seed):
                save(fitter, fit)
                results |= {"output_dir": options.output_dir, "saved": scores[0]}
            del fit  # before the next model is loaded
            log.info(f"{side.capitalize()}, seed {seed}: {metric} {scores[-1][metric]:.3f}")
        results[side] = {key: summarised([each[key] for each in scores]) for key in majority}

    ours, rivals = runs.pop("model"), runs | {"tfidf": [linear]}
    results["against"] = {side: paired_gain(task, ours, theirs, metric) for side, theirs in rivals.items()}
    if task.classes:
        results |= {"by_class": by_class(task, ours, metric), "confusions": confusions(task, ours)}
    return results
