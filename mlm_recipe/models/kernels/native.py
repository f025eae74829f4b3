"""Builds `native.c` with the system's C compiler, and gives its functions gradients.

A small model's step on a CPU is mostly not matrix products, but passes over memory between them. These
kernels make one pass where PyTorch makes several. Building them takes three seconds, once, where
`torch.compile` takes a minute.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.files import digest

SOURCE = Path(__file__).with_suffix(".c")
COMPILER = ["cc", "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-fPIC"]
LANES, NORM_BLOCK = 16, 64  # the most that any build has
REPAID_FLOPS = 2e11  # a shorter run is over before they would be built
DTYPES = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}


def can_build() -> bool:
    """Apple's compiler has no OpenMP."""
    return sys.platform == "linux" and shutil.which(COMPILER[0]) is not None


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL:
    command = [*COMPILER, DTYPES[dtype]]
    # Machines may share a home folder. The compiler's macros tell its version and the processor's features.
    macros = subprocess.run([*command, "-dM", "-E", "-"], input="", capture_output=True, text=True).stdout
    name = f"{digest([command, sorted(macros.splitlines()), SOURCE.read_text()])}.so"
    if not (path := Recipe().cache_folder / "kernels" / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            built = subprocess.run([*command, "-shared", SOURCE, "-o", draft, "-lm"], capture_output=True)
            if built.returncode:
                raise RuntimeError(built.stderr.decode(errors="replace"))
            draft.replace(path)
    return ctypes.CDLL(str(path))


def _run(name: str, first: Tensor, *others: Tensor | float | None) -> None:
    """Tensors are contiguous, and the first has the type that the kernel is built for."""

    def argument(value: Tensor | float | None) -> Any:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        return None if value is None else (ctypes.c_int64 if type(value) is int else ctypes.c_double)(value)  # type: ignore[arg-type]

    getattr(_library(first.dtype), name)(*map(argument, (first, *others, torch.get_num_threads())))


def suits(values: Tensor, width: int) -> bool:
    is_plain = values.is_cpu and values.dtype in DTYPES and not torch.compiler.is_compiling()
    return is_plain and width % LANES == 0


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        values, rows = values.contiguous(), values.numel() // len(gain)
        normed, (means, scales) = torch.empty_like(values), gain.new_empty(2, rows)
        _run("norm", values, gain, bias, normed, means, scales, rows, len(gain), float(epsilon))
        ctx.save_for_backward(values, gain, means, scales)
        return normed

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        values, gain, means, _ = saved = ctx.saved_tensors
        grad, sums = torch.empty_like(values), gain.new_zeros(-(-len(means) // NORM_BLOCK), 2, len(gain))
        _run("norm_backward", *saved, output_grads[0].contiguous(), grad, sums, len(means), len(gain))
        gain_grad, bias_grad = sums.sum(0)
        return grad, gain_grad, bias_grad if ctx.needs_input_grad[2] else None, None


class Gate(torch.autograd.Function):
    """The GELU of the first half of the last dimension, times the second half."""

    @staticmethod
    def forward(ctx: Any, joint: Tensor) -> Tensor:
        joint, width = joint.contiguous(), joint.shape[-1] // 2
        gated = joint.new_empty(*joint.shape[:-1], width)
        _run("gate", joint, gated, gated.numel() // width, width)
        ctx.save_for_backward(joint)
        return gated

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> Tensor:
        [joint], slopes = ctx.saved_tensors, output_grads[0].contiguous()
        grad, width = torch.empty_like(joint), slopes.shape[-1]
        _run("gate_backward", joint, slopes, grad, slopes.numel() // width, width)
        return grad


class Documents(NamedTuple):
    """In place of a mask."""

    ids: Tensor  # sequences, length
    reach: int  # how far to either side a token sees


class Attention(torch.autograd.Function):
    """From the joint projection to the mixed values. `cos` and `sin` are (length, head size)."""

    @staticmethod
    def forward(ctx: Any, joint: Tensor, documents: Documents, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.layout = documents.ids.long().contiguous(), cos.float().contiguous(), sin.float().contiguous()
        ctx.reach, joint = documents.reach, joint.contiguous()
        ctx.save_for_backward(joint)
        return Attention._attend(ctx, joint, None, joint.new_empty(*joint.shape[:2], joint.shape[2] // 3))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        [joint] = ctx.saved_tensors
        grad = Attention._attend(ctx, joint, output_grads[0].contiguous(), torch.empty_like(joint))
        return grad, None, None, None

    @staticmethod
    def _attend(ctx: Any, joint: Tensor, slopes: Tensor | None, result: Tensor) -> Tensor:
        sequences, (length, size) = len(joint), ctx.layout[1].shape
        room = (length + 2 * LANES) * (4 * size + 2 * LANES)
        scratch = torch.empty(torch.get_num_threads(), room, dtype=torch.float32)
        shape = sequences, length, joint.shape[2] // (3 * size), size
        _run("attention", joint, slopes, result, *ctx.layout, scratch, room, *shape, ctx.reach)
        return result


def score(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A `ChunkScorer`, which turns the logits into their gradient where they lie."""
    if not 0 <= label.min() <= label.max() < logits.shape[1]:
        raise IndexError(f"A label lies outside the {logits.shape[1]:,} tokens.")
    losses, is_correct = (logits.new_empty(len(logits), dtype=kind) for kind in (torch.float32, torch.bool))
    _run("cross_entropy", logits, label.contiguous(), losses, is_correct, *logits.shape)
    return losses, is_correct, logits
