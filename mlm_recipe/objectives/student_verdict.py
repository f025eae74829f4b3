"""Says how much of its teacher a distilled student keeps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlm_recipe.evidence import FEWEST_EXAMPLES, Interval
from mlm_recipe.messages import count

SCORE_BARS = (0.75, 0.9)  # for near, and for good
VARIANCE_BARS = {"vector": (0.5, 0.75), "distill": (0.25, 0.5)}
LEAST_SEARCH = 0.2  # a share of less is noise, as where half a short text must find its other half
NAMED_CLASSES = 3
MORE_TEXT = "Give more text, or a larger --validation_split_percentage."


class Kept(NamedTuple):
    """The measure that a student is judged by."""

    words: str  # which continue "The student"
    share: Interval | None
    unit: str  # of its examples
    bars: tuple[float, float]
    trivial: float = 0.0  # the share that a constant answer would get


def student_verdict(metrics: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns a grade and its grounds, or None if nothing was scored."""
    found = {key: value for key, value in metrics.items() if value is not None}
    if (kept := _kept(found)) is None:
        return None
    grade, advice = _graded(kept)
    classes = _classes_in_doubt(found) if grade != "unknown" else []
    if grade == "good" and classes:
        grade, advice = "near", "Give it more text of those classes."
    interval = f" ({kept.share.bounds('.0%')})" if kept.share else ""
    sentences = [f"The student {kept.words}{interval}.", *classes, advice, _size_and_speed(found)]
    return grade, " ".join(filter(None, sentences))


def _kept(found: Mapping[str, Any]) -> Kept | None:
    if "eval_agreement" in found:
        texts = count(found["eval_agreement_texts"], "held-out text")
        if share := Interval.from_metrics(found, "eval_class_agreement"):
            words = (
                f"gives its teacher's answer for {found['eval_agreement']:.1%} of {texts}. With each class "
                f"counted equally, they agree {share.estimate:.1%}"
            )
            return Kept(words, share, "texts", SCORE_BARS, found["eval_trivial_agreement"])
        words = f"agrees {found['eval_agreement']:.1%} with its teacher on {texts}"
        return Kept(words, Interval.from_metrics(found, "eval_score_agreement"), "texts", SCORE_BARS)
    theirs, queries = found.get("teacher_eval_search_ndcg", 0), found.get("eval_search_queries", 0)
    if theirs >= LEAST_SEARCH and queries >= FEWEST_EXAMPLES:
        own = found["eval_search_ndcg"]
        words = (
            f"has an nDCG@10 of {own:.3f} against {theirs:.3f} for {queries:,} held-out sentences, and so "
            f"keeps {own / theirs:.0%} of its teacher's search"
        )
        return Kept(words, Interval.from_metrics(found, "eval_search_share"), "sentences", SCORE_BARS)
    if "eval_distill_loss" not in found:
        return None
    name, label = ("vector", "vectors") if "teacher_eval_search_ndcg" in found else ("distill", "states")
    explained = max(0, 1 - found[f"eval_{name}_loss"])
    words = f"explains {explained:.0%} of the variance in its teacher's {label} on held-out text"
    return Kept(words, Interval.from_metrics(found, f"eval_{name}_lead"), "texts", VARIANCE_BARS[name])


def _graded(kept: Kept) -> tuple[str, str]:
    """Returns the grade and the advice. A good student is clearly above the lower bar too."""
    share, (near, good) = kept.share, kept.bars
    if share is None:
        return "unknown", "No interval was recorded, so it is not known how far that holds on new text."
    if share.examples < FEWEST_EXAMPLES:
        return (
            "unknown",
            f"It is not known whether that holds on new text: {share.doubt(kept.unit)}. {MORE_TEXT}",
        )
    if share.estimate < good:
        return "near" if share.estimate >= near else "poor", "Give it a larger budget or more text."
    if share.outcome(rival := max(near, kept.trivial)) != "better":
        return "near", f"It is not known whether that is above {rival:.0%} on new text. {MORE_TEXT}"
    return "good", ""


def _classes_in_doubt(found: Mapping[str, Any]) -> list[str]:
    sentences = [
        f"They differ on '{each['name']}': the teacher gives it to {count(each['teacher'], 'text')}, the "
        f"student to {each['student']:,}, and both to {each['both']:,}."
        for each in found.get("missed_classes", ())[:NAMED_CLASSES]
    ]
    if unseen := found.get("unseen_classes"):
        names = ", ".join(f"'{name}'" for name in unseen[:NAMED_CLASSES])
        others = f" or {len(unseen) - NAMED_CLASSES:,} more" if len(unseen) > NAMED_CLASSES else ""
        sentences.append(
            f"No held-out text got {names}{others}, so it is not known whether the student can give that."
        )
    return sentences


def _size_and_speed(found: Mapping[str, Any]) -> str:
    if "teacher_parameters" not in found:
        return ""
    speed, slower = found["texts_per_second"], found["teacher_texts_per_second"]
    return (
        f"It has {found['parameters']:,} parameters against {found['teacher_parameters']:,}, and one core "
        f"reads {speed:,.0f} texts a second against {slower:,.0f}: {speed / slower:.1f} times as many."
    )
