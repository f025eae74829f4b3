"""A trained language model, ready to give losses: ours or any other on the Hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlm_recipe.collation.masking import Batch, Masker
from mlm_recipe.collation.stream import RowStream
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.corpus.tokenizer import load_tokenizer, ordinary_table
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import backbone_of, is_causal
from mlm_recipe.models.detection import GENERATOR_FOLDER
from mlm_recipe.models.pretrained import pretrained_model, stored_config
from mlm_recipe.models.vocabulary import own_tokenizer
from mlm_recipe.training import hardware
from mlm_recipe.training.tally import Tally, count_tokens, to_metrics

USUAL_LENGTH = 128


class Scorer:
    """`keys` are recipe keys. It scores in full precision unless they say otherwise."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        if (generator := Path(name, GENERATOR_FOLDER).expanduser()).is_dir():
            log.info(
                "A discriminator fills no masks, so its generator is scored. Use finetune to score the "
                "encoder."
            )
            name = str(generator)
        config = stored_config(name)
        objective = "clm" if is_causal(config) else "mlm"
        self.tokenizer = load_tokenizer(keys.get("tokenizer_name") or name, objective)
        own_tokenizer(name, self.tokenizer, objective, config.vocab_size)
        self.longest = min(
            self.tokenizer.model_max_length, backbone_of(config.model_type).most_positions(config)
        )
        defaults = {"max_seq_length": min(USUAL_LENGTH, self.longest), "precision": "fp32"}
        self.recipe = load_recipe(**defaults | keys, model_name_or_path=name, objective=objective)
        self.device = hardware.device_type(self.recipe)
        self.dtype = hardware.DTYPES[hardware.choose_precision(self.recipe.precision, self.device)]
        model: Any = pretrained_model(self.recipe, name, self.tokenizer, self.tokenizer)
        if model.untrained_heads:
            raise RecipeError(
                f"'{name}' has no trained {' or '.join(model.untrained_heads)}, so its scores would be "
                "noise. Score it with 'mlm-recipe finetune', or continue its pretraining first."
            )
        self.model, self.batch_size = (
            model.to(self.device).eval(),
            self.recipe.per_device_eval_batch_size or 16,
        )

    def _running(self) -> Any:
        return torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32)

    @torch.no_grad()
    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        tally, is_ordinary = Tally(), torch.from_numpy(ordinary_table(self.tokenizer))
        for batch in batches:
            tally.add(count_tokens(batch, is_ordinary, self.tokenizer.pad_token_id))
            with self._running():
                tally.add(
                    self.model(**{name: value.to(self.device) for name, value in batch.items()})["sums"]
                )
        totals = tally.totals(None)
        return to_metrics(totals, self.model.loss_weights) | {
            "targets": int(totals["mlm_count"] + totals["clm_count"])
        }

    def held_out_metrics(self, stream: RowStream) -> dict[str, float]:
        masker, rows = Masker.from_recipe(self.tokenizer, self.recipe).held_out(), range(len(stream))
        starts = rows[:: self.batch_size]
        return self.metrics(masker.batch(stream.read(rows[at : at + self.batch_size])) for at in starts)

    @torch.no_grad()
    def losses(self, input_ids: np.ndarray, attention_mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """One for each label, in reading order."""
        with self._running():
            arrays = (
                torch.from_numpy(array).to(self.device) for array in (input_ids, attention_mask, labels)
            )
            return self.model.target_losses(*arrays).double().cpu().numpy()
