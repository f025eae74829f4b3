"""Settings that belong to the whole process. A call borrows them, and a notebook gets them back."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import patch_environment
from transformers.utils import logging

from mlm_recipe.machine import core_quota

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # glibc's numbers for them
MOST_GRAPHS = 64


@contextmanager
def borrowed_torch() -> Iterator[None]:
    """The set-up of every command that runs a model. It undoes that, and whatever a Trainer sets."""
    with ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state())
        is_in_use = torch.cuda.is_initialized()
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if is_in_use else []))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for name in ("deterministic", "benchmark"):
            undo.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        undo.enter_context(_device_settings())
        # Under FSDP's default, a weight that the files lack would stay on `meta` in the other processes.
        undo.enter_context(patch_environment(fsdp_cpu_ram_efficient_loading="false"))
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        for kind in (AcceleratorState, GradientState, PartialState):  # a Trainer of the user's may hold them
            undo.callback(kind._shared_state.update, dict(kind._shared_state))
            undo.callback(kind._shared_state.clear)
        undo.enter_context(no_loading_bars())
        undo.enter_context(keeping_freed_memory())
        if (quota := core_quota()) and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), quota))
        yield


@contextmanager
def step_settings(forgiving: bool = False) -> Iterator[None]:
    """For training steps. Once they are `forgiving`, a layer that fails to compile anew runs as it is."""
    # Equal layers share their graphs, which DDP must not cut up, and each kind of layer needs its own.
    compiling = {"optimize_ddp": False, "recompile_limit": MOST_GRAPHS, "suppress_errors": forgiving}
    with torch._dynamo.config.patch(compiling), _device_settings():
        yield


@contextmanager
def _device_settings() -> Iterator[None]:
    """Also for a user's own Trainer, which no command surrounds."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        # Under a mask, cuDNN's attention gives NaN gradients at some lengths (PyTorch's issue 196678).
        undo.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
        backends.cuda.enable_cudnn_sdp(False)
        # TF32 has old and new switches, whose getters raise where they disagree. The old also set the new.
        general = backends.fp32_precision
        for each in (backends.cuda.matmul, backends.mkldnn.matmul):
            own = each.fp32_precision
            undo.callback(setattr, each, "fp32_precision", "none" if own == general else own)
        undo.callback(setattr, backends, "fp32_precision", general)
        try:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        except RuntimeError:  # `transformers` sets the new alone, and the compiler reads the old
            undo.callback(torch.set_float32_matmul_precision, "highest")
            set_tf32(backends.cuda.matmul.fp32_precision == "tf32")
        yield


def set_tf32(is_on: bool) -> None:
    """Not through `transformers`, which does so only once in a process."""
    torch.set_float32_matmul_precision("high" if is_on else "highest")


@contextmanager
def no_loading_bars() -> Iterator[None]:
    """There would be one for every load and save."""
    earlier = logging.set_tqdm_hook(lambda bar, args, keys: bar(*args, **keys | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stops glibc from returning each large tensor to the kernel, only to fault it in again next step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(MMAP_MAX, 0)
    try:
        yield
    finally:  # the old values cannot be read, so these are the ones that glibc itself settles on
        for setting, value in ((TRIM_THRESHOLD, 2**26), (MMAP_THRESHOLD, 2**25), (MMAP_MAX, 2**16)):
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
