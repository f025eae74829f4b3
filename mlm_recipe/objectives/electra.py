"""Replaced-token detection (ELECTRA): a generator fills the masks, and the model finds its fakes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, hashed, uniform
from mlm_recipe.config.recipe import RTD_KEYS
from mlm_recipe.corpus.tokenization.vocabulary import ordinary_table
from mlm_recipe.evidence import Interval
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.objectives.base import Arrays, Lead, Loss, Sums, Totals, summed
from mlm_recipe.objectives.mlm import MaskedLM
from mlm_recipe.run_outputs import GENERATOR_FOLDER

# The generator takes these from the model whose embeddings it shares.
SHARED_FIELDS = (
    "vocab_size", "embedding_size", "max_position_embeddings", "type_vocab_size", "tie_word_embeddings",
)  # fmt: skip
DETECTION = Loss(
    "rtd",
    "detection",
    ("precision", "recall"),
    ("trivial", "rtd_baseline_loss"),
    description="Detection: telling replaced tokens from original ones",
)


class Electra(MaskedLM):
    losses = (*MaskedLM.losses, DETECTION)
    description, judged_at = "replaced-token detection", "at its generator's [MASK] positions"
    default_model_type = "electra"
    preview_note = "A generator fills these in. The model then judges every token that is not dimmed."
    fills_masks, gets_auxiliaries, keeps_head = False, False, True
    keys = (*RTD_KEYS, *MaskedLM.keys)
    defaults: Mapping[str, Any] = {"mlm_probability": 0.15}
    score_labels: Mapping[str, str] = {
        "eval_rtd_loss": "Held-out detection loss",
        "eval_rtd_baseline_loss": "Trivial detection loss",
        "eval_rtd_precision": "Detection precision",
        "eval_rtd_recall": "Detection recall",
    }

    @property
    def signal_density(self) -> float:
        return 1.0

    def after_masking(self, sequences: Sequences, arrays: Arrays) -> Arrays:
        """The generator samples with these, so no hardware detail enters."""
        sequence, column = np.nonzero(arrays["labels"] != UNSCORED)
        draws = np.zeros(sequences.input_ids.shape, dtype=np.float32)
        draws[sequence, column] = uniform(hashed(Purpose.SAMPLE, sequences.keys)[sequence], column)
        return {"sample_draws": draws}

    def other_configs(self, config: Any, origin: str | None) -> list[Any]:
        from mlm_recipe.models.configs import build_config
        from mlm_recipe.models.pretrained import stored_config

        if origin and (source := self._generator_source(origin)):
            generator, width = stored_config(source), getattr(config, "embedding_size", config.hidden_size)
            found = generator.model_type, getattr(generator, "embedding_size", 0), generator.vocab_size
            if found != ("electra", width, config.vocab_size):
                raise RecipeError(
                    f"'{source}' cannot share the embeddings of '{origin}': it must be an ELECTRA generator "
                    f"with {config.vocab_size:,} tokens of size {width}. Choose another, or leave it out for "
                    "a new one."
                )
            return [generator]
        if shared := [key for key in SHARED_FIELDS if key in self.recipe.generator_config]:
            raise RecipeError(
                f"generator_config cannot set {shared[0]}, since the generator shares the model's "
                "embeddings. Set it in model_config."
            )
        fields = self._generator_fields(config)
        generator = build_config("electra", fields, self.tokenizer, None, "generator_config")
        generator.vocab_size, generator.pad_token_id = config.vocab_size, config.pad_token_id
        return [generator]

    def _generator_source(self, origin: str) -> str | None:
        beside, is_first = user_path(origin, GENERATOR_FOLDER), origin == self.recipe.model_name_or_path
        return (is_first and self.recipe.generator_name_or_path) or (str(beside) if beside.is_dir() else None)

    def _generator_fields(self, config: Any) -> dict[str, Any]:
        """An ELECTRA, which can be narrower than its embeddings: as deep as the model, with fewer heads."""
        from mlm_recipe.models.backbones import backbone_of

        heads = max(1, round(config.num_attention_heads * self.recipe.generator_size))
        share = heads / config.num_attention_heads
        inner = backbone_of(config.model_type).intermediate_size(config)
        equal = ("num_hidden_layers", "vocab_size", "max_position_embeddings", "initializer_range")
        dropouts = ("hidden_dropout_prob", "attention_probs_dropout_prob")
        return {
            "num_attention_heads": heads,
            "hidden_size": round(share * config.hidden_size),
            "intermediate_size": max(1, round(share * inner)),
            "embedding_size": getattr(config, "embedding_size", config.hidden_size),
            "type_vocab_size": getattr(config, "type_vocab_size", 2),
            **{key: getattr(config, key) for key in equal},
            **{key: getattr(config, key, 0.0) for key in dropouts},
        } | self.recipe.generator_config

    def new_stocks(self, configs: list[Any]) -> list[Any]:
        from transformers import AutoModel, ElectraForMaskedLM, ElectraForPreTraining

        config, generator = configs
        stock = ElectraForPreTraining(config) if _has_own_head(config) else AutoModel.from_config(config)
        return [stock, ElectraForMaskedLM(generator)]

    def trained_stocks(self, origin: str, configs: list[Any]) -> tuple[list[Any], set[str]]:
        from transformers import AutoModel, ElectraForMaskedLM, ElectraForPreTraining

        from mlm_recipe.models.pretrained import load_stock

        config, generator = configs
        kind = ElectraForPreTraining if _has_own_head(config) else AutoModel
        stock, missing = load_stock(kind, origin, config)
        if source := self._generator_source(origin):
            return [stock, load_stock(ElectraForMaskedLM, source, generator)[0]], missing
        log.warning(
            f"'{origin}' comes with no generator, so a new one is trained. See generator_name_or_path."
        )
        return [stock, ElectraForMaskedLM(generator)], missing

    def attach(self, model: Any, other_stocks: list[Any]) -> None:
        import torch

        from mlm_recipe.models.network import Network, SideHead

        stock, [generator] = model.stock, other_stocks
        if _has_own_head(
            model.config
        ):  # with positions and segments; other backbones add those their own way
            generator.electra.embeddings = stock.electra.embeddings
        else:
            model.rtd_head = SideHead(model.config, 1, torch.nn.GELU())
        model.add_module(GENERATOR_FOLDER, Network(generator))
        generator.set_input_embeddings(stock.get_input_embeddings())
        generator.get_output_embeddings().weight = stock.get_input_embeddings().weight
        is_ordinary = ordinary_table(self.tokenizer)
        is_real = np.pad(is_ordinary, (0, model.config.vocab_size - len(is_ordinary)))
        model.register_buffer("is_real", torch.from_numpy(is_real), persistent=False)
        if (pooler := getattr(stock, "pooler", None)) is not None:
            pooler.requires_grad_(False)  # nothing trains it, but the stock class expects it

    @property
    def loss_weights(self) -> dict[str, float]:
        return {"mlm": 1.0, "rtd": self.recipe.rtd_loss_weight}

    def counts(self, batch: Batch, real_tokens: int) -> dict[str, int]:
        return super().counts(batch, real_tokens) | {"rtd": real_tokens}

    def forward(self, model: Any, batch: Batch, reads: str | None) -> tuple[Sums, Any]:
        import torch

        from mlm_recipe.models.kernels.cross_entropy import Sampling

        ids, targets = batch["input_ids"], batch["targets"]
        if "sample_draws" in batch:
            draws = batch["sample_draws"].flatten()[targets]
        else:
            draws = torch.rand(len(targets), device=targets.device)
        prediction = model.generator.predict(batch, sampling=Sampling(draws, model.is_real))
        filled, original = (
            ids.flatten().index_copy(0, targets, tokens).view(ids.shape)
            for tokens in (prediction.scores.samples, batch["labels"].flatten()[targets])
        )
        hidden = model.encode(**batch | {"input_ids": filled})
        head = model.stock.discriminator_predictions if _has_own_head(model.config) else model.rtd_head
        logits = head(hidden).float().view(ids.shape)
        is_scored, is_replaced = model.is_real[original], filled != original
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, is_replaced.float(), reduction="none"
        )
        is_flagged = (logits > 0) & is_scored
        return {
            **self.token_sums(model.generator, batch, prediction),
            **summed("rtd", losses, is_flagged == is_replaced, is_scored),
            "rtd_replaced": (is_replaced & is_scored).sum(),
            "rtd_flagged": is_flagged.sum(),
            "rtd_caught": (is_flagged & is_replaced).sum(),
        }, hidden

    def flops_per_token(
        self, configs: list[Any], length: int, candidates: float | None = None, share: float | None = None
    ) -> float:
        """`configs` may lack the generator's, while the model's shape is still being chosen."""
        from transformers import ElectraConfig

        from mlm_recipe.models.backbones import PER_MULTIPLY_ADD, encoder_flops, flops_per_token

        config = configs[0]
        generator = configs[1] if configs[1:] else ElectraConfig(**self._generator_fields(config))
        own = encoder_flops(config, length, 1.0) + PER_MULTIPLY_ADD * config.hidden_size**2
        share = self.target_share if share is None else share
        return own + flops_per_token(generator, length, share, candidates)

    def metrics(self, totals: Totals) -> dict[str, float]:
        metrics = super().metrics(totals)
        if totals["rtd_count"]:
            metrics["replaced_share"] = share = totals["rtd_replaced"] / totals["rtd_count"]
            metrics["rtd_baseline_loss"] = -sum(p * math.log(p) for p in (share, 1 - share) if p)
            metrics["rtd_precision"] = totals["rtd_caught"] / max(1, totals["rtd_flagged"])
            metrics["rtd_recall"] = totals["rtd_caught"] / max(1, totals["rtd_replaced"])
        return metrics

    def leads(self, totals: Totals) -> dict[str, Lead]:
        if not totals["rtd_count"]:
            return {}
        metrics = self.metrics(totals)
        lead = Lead(metrics["rtd_baseline_loss"] - metrics["rtd_loss"], totals["rtd_replaced"])
        return super().leads(totals) | {"rtd": lead}

    def doubt(self, metrics: Mapping[str, Any]) -> str | None:
        lead = Interval.from_metrics(metrics, "eval_rtd_lead")
        if lead is None or not (reason := lead.doubt("replaced tokens")):
            return None
        return (
            "It is not known whether it tells replaced tokens apart: it leads the trivial loss by "
            f"{lead.estimate:.3f} ({lead.bounds('.3f')}), and {reason}."
        )

    def judge(self, metrics: Mapping[str, Any], figures: str) -> tuple[str | None, str]:
        loss, trivial = metrics["eval_rtd_loss"], metrics["eval_rtd_baseline_loss"]
        failure = "does not yet tell replaced tokens apart" if loss > 0.98 * trivial else None
        return failure, f"a detection loss of {loss:.3f} against a trivial {trivial:.3f}, and {figures}"


def _has_own_head(config: Any) -> bool:
    return bool(config.model_type == "electra")
