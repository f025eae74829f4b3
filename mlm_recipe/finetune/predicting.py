"""Labels the texts of files with a saved task model, a few hundred at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers.pre_tokenizers import BertPreTokenizer
from torch import Tensor

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.config.task_options import FinetuneOptions, PredictOptions
from mlm_recipe.corpus.readers.decoding import tidy
from mlm_recipe.corpus.readers.formats import DOCUMENT_READERS, RECORD_READERS, detect_format
from mlm_recipe.corpus.readers.labelled import read_records
from mlm_recipe.corpus.readers.records import SAMPLED_RECORDS, USUAL_COLUMNS, named_column
from mlm_recipe.corpus.readers.text_files import plain_documents
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.finetune.encoding import for_each_label, sequences_of
from mlm_recipe.finetune.entities import entities, marks_entities
from mlm_recipe.finetune.records import LABELS, text_columns
from mlm_recipe.finetune.saved import trained_columns
from mlm_recipe.finetune.task_models import decoded, kind_of, task_class, task_outputs
from mlm_recipe.messages import RecipeError, count, log
from mlm_recipe.models.backbones import longest_sequence
from mlm_recipe.models.pretrained import load_stock, stored_config
from mlm_recipe.training import devices

TEXTS_AT_ONCE = 512


class Given(NamedTuple):
    place: dict[str, Any]  # what joins a prediction to its input
    texts: tuple[str, ...]  # one text, a pair, or the words to tag; none if the record is empty


def prediction(texts: Sequence[str], outputs: Tensor, kind: str, classes: Sequence[str]) -> dict[str, Any]:
    """What is written for one example, from its lines of logits."""
    guesses = decoded(outputs, kind, classes)
    if kind == "tagging":
        found = sorted(entities([guesses])) if marks_entities(classes) else None
        spans = [
            {"label": x, "text": " ".join(texts[a:b]), "start": a, "end": b} for _, a, b, x in found or ()
        ]
        return {"tokens": list(texts), "prediction": guesses} | ({} if found is None else {"entities": spans})
    shown = dict(zip(("text", "text_pair"), texts, strict=False)) | {"prediction": guesses[0]}
    if kind == "regression":
        return shown
    if kind == "classification":
        return shown | {"score": round(outputs[0].softmax(0).max().item(), 6)}
    return shown | {
        "scores": {x: round(p, 6) for x, p in zip(classes, outputs[0].sigmoid().tolist(), strict=True)}
    }


class Predictor:
    def __init__(self, name: str, options: PredictOptions) -> None:
        self.config, self.options, self.columns = stored_config(name), options, trained_columns(name)
        if (kind := kind_of(self.config)) is None:
            raise RecipeError(
                f"'{name}' is an encoder with no task head. Give it one with 'mlm-recipe finetune "
                "--output_dir', and name that folder."
            )
        self.kind, self.classes = kind, [self.config.id2label[n] for n in range(self.config.num_labels)]
        self.tokenizer = load_tokenizer(name, "clm")
        self.length = longest_sequence(self.config, self.tokenizer)
        model, missing = load_stock(task_class(kind, self.config), name, self.config)
        if missing:
            raise RecipeError(f"'{name}' lacks weights such as {min(missing)}. Use a whole task model.")
        self.model = model.to(
            devices.device_type(Recipe(trainer_options={"use_cpu": options.use_cpu}))
        ).eval()

    def predictions(self, files: Sequence[Path]) -> Iterator[dict[str, Any]]:
        cut = 0
        for path in files:
            inputs = self._inputs(path)
            while chunk := list(itertools.islice(inputs, TEXTS_AT_ONCE)):
                filled = [given.texts for given in chunk if given.texts]
                sequences = sequences_of(filled, self.kind, self.tokenizer, self.config, self.length)
                cut += sum(each.words is None and len(each.ids) >= self.length for each in sequences)
                outputs = iter(self._outputs(filled, sequences))
                for place, texts in chunk:
                    found = prediction(texts, next(outputs), self.kind, self.classes) if texts else {}
                    yield place | (found or {"prediction": None})
        if cut:
            log.warning(f"Only the first {self.length} tokens were read of {count(cut, 'text')}.")

    def _outputs(self, texts: Sequence[tuple[str, ...]], sequences: Any) -> Sequence[Tensor]:
        if not texts:
            return []
        pad_id, size = self.tokenizer.pad_token_id, self.options.per_device_eval_batch_size
        outputs = for_each_label(lambda batch: task_outputs(self.model, batch, pad_id), sequences, size).cpu()
        return outputs.split([len(words) for words in texts] if self.kind == "tagging" else 1)

    def _inputs(self, path: Path) -> Iterator[Given]:
        options = self.options
        names = [*filter(None, (options.text_column, *self.columns)), *USUAL_COLUMNS, *LABELS]
        kind = detect_format(path, options.encoding, names)
        records: Iterator[Mapping[str, Any]]
        if kind in RECORD_READERS or kind == "conll":
            records = (record for _, record in read_records(path, options.encoding, names, keeps_empty=True))
            sample = list(itertools.islice(records, SAMPLED_RECORDS))
            columns, records = self._columns(sample, path), itertools.chain(sample, records)
        else:
            reader = DOCUMENT_READERS.get(kind)
            texts = reader(path, options.encoding) if reader else None
            texts = texts or plain_documents(path, options.encoding, options.document_separator)
            columns, records = ["text"], ({"text": text} for text in texts)
        if len(columns) < len(self.columns):
            raise RecipeError(
                f"The model was trained on pairs, and {path} has one text in a record. Give it two columns, "
                "and name them with --text_column and --text_pair_column."
            )
        for index, record in enumerate(records):
            place = {"file": str(path), "index": index}
            if isinstance(own_id := record.get(named_column(record, ["id", "idx"]) or ""), str | int):
                place["id"] = own_id
            yield Given(place, self._texts([record.get(named_column(record, [x]) or "") for x in columns]))

    def _columns(self, sample: list[Mapping[str, Any]], path: Path) -> list[str]:
        asked = [self.options.text_column, self.options.text_pair_column]
        names = {name for record in sample for name in record}
        if not any(asked) and self.columns and all(named_column(names, [name]) for name in self.columns):
            return self.columns
        found = text_columns(
            sample, FinetuneOptions(text_column=asked[0], text_pair_column=asked[1]), str(path)
        )
        return found[: len(self.columns) or None]

    def _texts(self, values: list[Any]) -> tuple[str, ...]:
        if self.kind == "tagging" and isinstance(values[0], list):
            return tuple(tidy(str(word)) for word in values[0])
        texts = tuple(tidy(_as_text(value)) for value in values)
        if self.kind == "tagging":
            return tuple(word for word, _ in BertPreTokenizer().pre_tokenize_str(texts[0]))
        return texts if all(texts) else ()


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    return "" if value is None or value != value else str(value)
