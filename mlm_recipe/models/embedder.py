"""An encoder with its own pooling, modules, length limit and prompts, as `sentence-transformers` runs it."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from safetensors.torch import load
from torch import Tensor, nn
from transformers import AutoModel

from mlm_recipe.corpus.tokenization.encoder import in_batches
from mlm_recipe.corpus.tokenization.tokenizer import load_tokenizer
from mlm_recipe.messages import RecipeError, summary
from mlm_recipe.models.backbones import backbone_of
from mlm_recipe.models.pooling import (
    PROMPT_NAMES,
    SETTINGS_FILES,
    listed_modules,
    prompt_for,
    routes_of,
    stored_pooling_files,
)
from mlm_recipe.models.pretrained import load_stock, missing_heads, stored_config

OLD_MODES = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}  # fmt: skip
LONGEST_TOKEN = 64  # characters, on average over a text
BATCH_TOKENS = 2048  # of a CPU, whose cache they fit; an accelerator takes 16 times as many


def pool(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    """(texts, positions, width) becomes (texts, width)."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, torch.finfo(hidden.dtype).min).amax(1)
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    weights = mask * places if mode == "weightedmean" else mask
    if mode in ("cls", "lasttoken"):
        weights = mask * (mask.cumsum(1) == (1 if mode == "cls" else mask.sum(1, keepdim=True)))
    total = weights.sum(1, keepdim=True).clamp(min=1)
    return (hidden * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Pooler(nn.Module):
    """All that follows the encoder. A `role` is "query", "document" or None, and picks a prompt and a route.

    With no files it takes the mean. Its weights are frozen, so its files stay true.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__()
        self.files, self.modes, self.pools_prompt = files, ["mean"], True
        self.settings = {key: value for name in SETTINGS_FILES for key, value in self._json(name).items()}
        roles = (None, *PROMPT_NAMES)
        self.routes = nn.ModuleDict({str(role): self._route(listed_modules(files), role) for role in roles})
        self.is_routed = any(routes_of(files, folder) for folder, _ in listed_modules(files))
        self.requires_grad_(False)

    def _json(self, name: str) -> Any:
        return json.loads(self.files.get(name, "{}"))

    def _route(self, modules: list[tuple[str, str]], role: str | None) -> nn.Sequential:
        layers = nn.Sequential()
        for folder, kind in modules:
            config = self._json(f"{folder}/config.json")
            if kind == "Pooling":
                old = [mode for name, mode in OLD_MODES.items() if config.get(f"pooling_mode_{name}")]
                modes = config.get("pooling_mode") or old or "mean"
                self.modes = [modes] if isinstance(modes, str) else modes
                self.pools_prompt = config.get("include_prompt", True)
            elif kind == "Dense" and not config.get("use_residual"):
                layers += self._dense(folder, config)
            elif kind == "Normalize":
                layers.append(Normalize())
            elif routes := routes_of(self.files, folder):
                layers += self._route(routes.get(role) or routes[None], role)
            elif kind != "Dropout" and (kind != "Transformer" or folder):
                raise ValueError(f"its module {folder} ({kind}) runs only in sentence-transformers")
        return layers

    def _dense(self, folder: str, config: dict[str, Any]) -> nn.Sequential:
        if stored := self.files.get(f"{folder}/model.safetensors"):
            weights = load(stored)
        else:
            weights = torch.load(io.BytesIO(self.files[f"{folder}/pytorch_model.bin"]), "cpu")
        linear = nn.utils.skip_init(nn.Linear, config["in_features"], config["out_features"], config["bias"])
        linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
        return nn.Sequential(linear, getattr(nn, config["activation_function"].rpartition(".")[2])())

    def prompt(self, role: str | None) -> str:
        return prompt_for(self.files, role)

    def forward(self, hidden: Tensor, mask: Tensor, role: str | None = None) -> Tensor:
        """`mask` is 1 where a position is pooled."""
        with torch.autocast(hidden.device.type, enabled=False):
            vectors = torch.cat([pool(hidden.float(), mask, mode) for mode in self.modes], 1)
            return self.routes[str(role)](vectors)


class Embedder:
    """`encoder` is a stock base model, and `files` are from `stored_pooling_files`."""

    def __init__(self, encoder: Any, tokenizer: Any, files: Mapping[str, bytes]) -> None:
        self.encoder, self.tokenizer = encoder, tokenizer
        try:
            self.pooler = Pooler(files).to(encoder.device)
        except (ValueError, KeyError, AttributeError, TypeError, RuntimeError) as error:
            raise RecipeError(
                f"Cannot make the vectors of '{encoder.name_or_path}': {summary(error)}. Choose a model with "
                "one encoder, and only Pooling, Dense, Normalize and Router modules."
            ) from None
        limit = self.pooler.settings.get("max_seq_length") or tokenizer.model_max_length
        self.longest = int(min(limit, backbone_of(encoder.config.model_type).most_positions(encoder.config)))

    @classmethod
    def load(cls, name: str, prompts: Mapping[str, str] | None = None, device: Any = "cpu") -> Self:
        """`prompts`, by role, replace the model's own."""
        files = stored_pooling_files(name, prompts)
        encoder, missing = load_stock(AutoModel, name, stored_config(name))
        missing_heads(name, encoder, missing)
        return cls(encoder.to(device).eval(), load_tokenizer(name, "clm"), files)

    def tokenize(self, texts: Sequence[str], role: str | None = None) -> list[list[int]]:
        """Returns the ids of each text, up to the model's limit."""
        # A tokenizer reads all that it is given before it truncates, at hundreds of bytes a character.
        prompted = [self.pooler.prompt(role) + text[: LONGEST_TOKEN * self.longest] for text in texts]
        if self.pooler.settings.get("do_lower_case"):
            prompted = [text.lower() for text in prompted]
        encoded = (self.tokenizer(x, truncation=True, max_length=self.longest) for x in in_batches(prompted))
        return [ids for batch in encoded for ids in batch["input_ids"]]

    def unpooled(self, role: str | None) -> int:
        """How many first positions are left out of the pooling, as a prompt's may be."""
        if self.pooler.pools_prompt or not self.pooler.prompt(role):
            return 0
        [ids] = self.tokenize([""], role)
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def vectors(self, ids: Sequence[list[int]], role: str | None = None) -> Tensor:
        """Of tokenised texts, in one batch."""
        batch = self.tokenizer.pad({"input_ids": ids}, padding_side="right", return_tensors="pt")
        mask = batch.to(self.encoder.device)["attention_mask"]
        hidden = self.encoder(**batch)[0]
        is_pooled = torch.arange(mask.shape[1], device=mask.device) >= self.unpooled(role)
        return self.pooler(hidden, mask * is_pooled, role)

    @torch.no_grad()
    def embed(self, texts: Sequence[str], role: str | None = None) -> Tensor:
        """On the CPU and in the texts' order. They have unit length only if the model normalises them."""
        ids = self.tokenize(texts, role)
        order = sorted(range(len(ids)), key=lambda number: -len(ids[number]))
        tokens, parts, done = BATCH_TOKENS * (1 if self.encoder.device.type == "cpu" else 16), [], 0
        while done < len(ids):
            batch = order[done : done + max(1, tokens // max(1, len(ids[order[done]])))]
            parts.append(self.vectors([ids[number] for number in batch], role).cpu())
            done += len(batch)
        if not (vectors := torch.cat(parts)).isfinite().all():
            raise RecipeError(
                f"The vectors of '{self.encoder.name_or_path}' are not finite. Use another checkpoint or, if "
                "it ran in fp16, --precision fp32."
            )
        return vectors[torch.tensor(order).argsort()]
