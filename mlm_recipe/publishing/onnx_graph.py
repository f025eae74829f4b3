"""Writes a model as an ONNX graph, and runs one in the place of that model."""

import importlib.util
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, summary
from mlm_recipe.models.embedder import PROMPT_NAMES, Embedder
from mlm_recipe.run_outputs import GRAPH_FILES

OPSET, MOST_BYTES = 17, 2**31
FOR_EACH_POSITION = {0: "batch_size", 1: "sequence_length"}


def check_installed(*modules: str) -> None:
    if lacking := [name for name in modules if not importlib.util.find_spec(name)]:
        raise RecipeError(f"ONNX models need {' and '.join(lacking)}. Run: pip install 'mlm-recipe[onnx]'")


class Network(nn.Module):
    """What the graph computes, under the names that Optimum gives: logits, or states and their pooling."""

    def __init__(self, model: Any, embedder: Embedder | None) -> None:
        super().__init__()
        self.model, self.pooler = model, embedder and embedder.pooler
        self.unpooled: dict[str | None, int] = {}
        if embedder:
            is_asymmetric = embedder.pooler.is_routed or any(map(embedder.unpooled, PROMPT_NAMES))
            self.unpooled = {
                role: embedder.unpooled(role) for role in (None, *[*PROMPT_NAMES] * is_asymmetric)
            }
        self.eval().requires_grad_(False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        first = self.model(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]
        if not self.pooler:
            return {"logits": first}
        places = attention_mask.cumsum(1)
        return {"last_hidden_state": first} | {
            f"{role or 'sentence'}_embedding": self.pooler(first, attention_mask * (places > skipped), role)
            for role, skipped in self.unpooled.items()
        }


def write_graph(network: Network, example: Mapping[str, Tensor], path: Path) -> None:
    """By tracing, as Optimum does. The newer exporter takes 25 times as long, and stores local paths."""
    if sum(weight.nbytes for weight in network.parameters()) >= MOST_BYTES:
        raise RecipeError("The model is over the 2 GB that one ONNX file holds. Export it with Optimum.")
    network.model.set_attn_implementation("eager")
    outputs = network(**example)
    axes = {name: FOR_EACH_POSITION if x.ndim == 3 else {0: "batch_size"} for name, x in outputs.items()}
    try:
        with warnings.catch_warnings(action="ignore"):  # of what a trace may get wrong, which is checked
            torch.onnx.export(
                network,
                tuple(example.values()),
                path,
                input_names=list(example),
                output_names=list(outputs),
                dynamic_axes=dict.fromkeys(example, FOR_EACH_POSITION) | axes,
                opset_version=OPSET,
                dynamo=False,
            )
    except OSError:
        raise
    except Exception as error:
        raise RecipeError(
            f"torch cannot state this {network.model.config.model_type} in ONNX: {summary(error)}. Serve it "
            "with transformers."
        ) from None


def quantise(source: Path, path: Path) -> None:
    """With a scale for each channel, and in 7 bits, since products of 8 overflow on CPUs without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    # Layers that share weights, as ALBERT's do, reach them through copies, which the quantiser would skip.
    model = onnx.load(source)
    weights = {weight.name for weight in model.graph.initializer}
    copies = {
        x.output[0]: x.input[0] for x in model.graph.node if x.op_type == "Identity" and x.input[0] in weights
    }
    for node in [*model.graph.node]:
        node.input[:] = [copies.get(name, name) for name in node.input]
        if node.output[0] in copies:
            model.graph.node.remove(node)
    logging.root.addHandler(quiet := logging.NullHandler())  # or its advice would set up the caller's logging
    try:
        quantize_dynamic(model, path, per_channel=True, reduce_range=True)
    finally:
        logging.root.removeHandler(quiet)


class OnnxModel:
    """Is called as a stock task model is. It runs on the CPU, with as many threads as torch has."""

    device = torch.device("cpu")

    def __init__(self, name: str | Path, graph: str, config: Any) -> None:
        check_installed("onnxruntime")
        import onnxruntime

        self.config, settings = config, onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
        try:
            path = cached_file(str(user_path(name)), graph)
            self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        except Exception as error:
            raise RecipeError(
                f"Cannot load {graph} of '{name}': {summary(error)}. Export it again."
            ) from None
        self.is_int8 = graph == GRAPH_FILES["int8"]
        self.input_names = [each.name for each in self.session.get_inputs()]
        self.output_names = [each.name for each in self.session.get_outputs()]

    def outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        values = self.session.run(None, {name: inputs[name].numpy() for name in self.input_names})
        return dict(zip(self.output_names, map(torch.from_numpy, values), strict=True))

    def __call__(self, **inputs: Tensor) -> SimpleNamespace:
        """int8 scales a whole batch at once, so there each text runs alone, and no other sways its answer."""
        if not self.is_int8:
            return SimpleNamespace(**self.outputs(**inputs))
        lines = [
            self.outputs(**{name: values[at : at + 1, :length] for name, values in inputs.items()})["logits"][
                0
            ]
            for at, length in enumerate(inputs["attention_mask"].sum(1).tolist())
        ]
        return SimpleNamespace(logits=nn.utils.rnn.pad_sequence(lines, batch_first=True))
