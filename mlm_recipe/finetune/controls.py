"""Scores an encoder on a task beside its controls, and beside any model that it should beat."""

import dataclasses
import itertools
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.evaluation.summaries import summarised
from mlm_recipe.finetune.analysis import Guesses, by_class, confusions, paired_gain
from mlm_recipe.finetune.fitter import Fit, TaskFitter
from mlm_recipe.finetune.linear_control import linear_guesses
from mlm_recipe.finetune.metrics import task_scores
from mlm_recipe.finetune.task import Task
from mlm_recipe.messages import log


def fresh_scores(task: Task, guesses: Guesses) -> dict[str, float]:
    """From guesses for every held-out example. Those for copies do not count."""
    right = [example.labels for example in task.fresh(task.held_out)]
    return task_scores(task.kind, task.fresh(guesses), right, task.metric)


def _majority(task: Task) -> Guesses:
    """The commonest training label, or their mean, for every example."""
    labels = [label for example in task.train for label in example.labels]
    guess = Counter(labels).most_common(1)[0][0] if task.classes else statistics.fmean(labels)
    return task.by_example(itertools.repeat(guess))


def finetune_scores(
    name: str, task: Task, options: FinetuneOptions, save: Callable[[TaskFitter, Fit], None]
) -> dict[str, Any]:
    """The first seed's model is the one to `save`. Choosing the best would flatter its score."""
    fitters, metric = {"model": TaskFitter(name, task, options)}, task.metric
    if options.baseline:  # loaded now, so that a wrong name costs no training
        fitters["baseline"] = TaskFitter(options.baseline, task, options)
    if options.controls:
        fitters["untrained"] = fitters["model"]
    results: dict[str, Any] = {"task": task.kind, "mode": options.mode, "metric": metric}
    results |= {"train_examples": len(task.train), "eval_examples": len(task.fresh(task.held_out))}
    results |= {"eval_copies": len(task.copies), "left_out": dict(task.left_out)} | fitters[
        "model"
    ].describe()
    runs: dict[str, list[Guesses]] = {side: [] for side in fitters} | {
        "tfidf": [task.by_example(linear_guesses(task))]
    }
    results |= {
        "majority": fresh_scores(task, _majority(task)),
        "tfidf": fresh_scores(task, runs["tfidf"][0]),
    }
    log.info(f"TF-IDF: {metric} {results['tfidf'][metric]:.3f}")
    seeds = range(options.seed, options.seed + options.seeds)
    for side, fitter in fitters.items():
        scores = []
        for seed in seeds:
            fit = fitter.fit(seed, is_trained=side != "untrained")
            runs[side].append([answer.labels for answer in fit.answers])
            scores.append(fresh_scores(task, runs[side][-1]))
            if options.output_dir and (side, seed) == ("model", options.seed):
                save(fitter, fit)
                results |= {"output_dir": options.output_dir, "saved": scores[0]}
            del fit  # before the next model is loaded
            log.info(f"{side.capitalize()}, seed {seed}: {metric} {scores[-1][metric]:.3f}")
        results[side] = {key: summarised([each[key] for each in scores]) for key in scores[0]}
    if task.copies:
        scores = [fresh_scores(dataclasses.replace(task, copies=()), guesses) for guesses in runs["model"]]
        results["with_copies"] = {key: statistics.fmean(each[key] for each in scores) for key in scores[0]}
    results["constant_seeds"] = [
        seed
        for seed, guesses in zip(seeds, runs["model"], strict=True)
        if len({x for own in guesses for x in own})
        == 1
        < len({x for own in task.held_out for x in own.labels})
    ]
    fresh = dataclasses.replace(task, held_out=task.fresh(task.held_out), copies=())
    rivals = {side: list(map(task.fresh, own)) for side, own in runs.items()}
    ours = rivals.pop("model")
    results["against"] = {side: paired_gain(fresh, ours, theirs, metric) for side, theirs in rivals.items()}
    if task.classes:
        results |= {"by_class": by_class(fresh, ours, metric), "confusions": confusions(fresh, ours)}
    return results
