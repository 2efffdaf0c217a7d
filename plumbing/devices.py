"""Which device to compute on, in what precision, and what is fast and lean there."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from data import Batch
from pghc import Reader
from plumbing.notes import say

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ANOTHER_TORCH = 'install the build of torch for your card (see "GPUs" in docs/usage.md)'


def default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    if "CUDA_VISIBLE_DEVICES" not in os.environ and (smi := shutil.which("nvidia-smi")):
        if subprocess.run([smi, "-L"], capture_output=True).stdout.startswith(b"GPU"):
            problem = f"torch {torch.__version__} cannot use this computer's NVIDIA card"
            say(f"{problem}, so the CPU is used: update its driver, or {ANOTHER_TORCH}")
    return "cpu"


def pick_device(name: str | None) -> torch.device:
    name = name or default_device()
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = f"torch {torch.__version__}: {str(error).splitlines()[0]}"
        advice = ANOTHER_TORCH if name.startswith("cuda") else "give cpu, cuda or mps"
        if "no kernel image" in reason:
            advice += '; a GTX 10-series card needs cu126 and "torch<2.15"'
        raise ValueError(f"--device {name} cannot be used ({reason}): {advice}") from None
    return device


def best_precision(device: torch.device) -> str:
    """bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"


def prepare(name: str | None, precision: str | None, rows: int = 24) -> tuple[torch.device, str]:
    """The device, and the precision or else its best. Every command calls this before any pass.

    It sets up the whole process for passes of `rows` rows.
    """
    device = pick_device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    precision = precision or best_precision(device)
    if precision not in ("fp32", best_precision(device)):
        say(f"this run goes on in {precision}, as it began: if that is slow here, add --fp32")
    # cuDNN's attention builds a plan for each new length, and an epoch has some 300 of them.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if device.type == "cpu":
        # glibc hands large blocks back to the system, which must then zero them again every step.
        if platform.libc_ver()[0] == "glibc":
            M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        # oneDNN compiles a GELU for each number of tokens, and keeps the last 1,024. Each lies
        # where its pass had room, and cuts the freed memory into ever smaller pieces. In fp32 none
        # is worth keeping. In bf16 the matrix products are oneDNN's too, and every layer needs the
        # same ones: attention's for each row, and the linear layers'.
        kernels = 0 if precision == "fp32" else 8 * rows + 32
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(kernels))
        if kernels:  # torch keeps their descriptions in a cache of its own, whose size cannot be 0
            os.environ.setdefault("LRU_CACHE_CAPACITY", str(kernels))
    return device, precision


def pass_size(device: torch.device, batch_size: int, micro_batch: int | None) -> int:
    """Windows in a training pass. On MPS, attention with dropout keeps its whole matrix."""
    return micro_batch or (min(batch_size, 4) if device.type == "mps" else batch_size)


def in_few_shapes(batch: Batch, longest: int) -> Batch:
    """Round L up to 64s, and T to 256s by packing some padding too. The mask still hides it."""
    L = batch.mask.shape[1]
    names = "ids", "segments", "mask", "context", "prior"
    grids = {name: F.pad(getattr(batch, name), (0, min(-L % 64, longest - L))) for name in names}
    packed = grids["mask"].flatten().clone()
    packed[(~packed).nonzero()[: -len(batch.slots) % 256]] = True
    return replace(batch, **grids, slots=packed.nonzero()[:, 0])


def send(batch: Batch, device: torch.device, longest: int) -> Batch:
    """MPS compiles a graph for each shape that it meets, and keeps them all."""
    return (in_few_shapes(batch, longest) if device.type == "mps" else batch).to(device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """Matrix products in `precision`. Weights, Adam's state, softmaxes and losses stay fp32."""
    if precision == "fp32":
        return nullcontext()
    # Each weight is used once in a pass, so a cache of casts would save nothing.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


def environment(device: torch.device) -> dict[str, Any]:
    """Where a figure was measured."""
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    cpu = f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} thread(s)"
    versions = {name: version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {
        "device": device.type,
        "hardware": f"Apple {platform.machine()} GPU" if device.type == "mps" else hardware,
        "versions": {"python": platform.python_version(), **versions},
    }


class CpuDropout(nn.Dropout):
    """PyTorch's own draws a whole random number for each element, and keeps its mask as floats.

    Here an element takes 16 random bits, so that one draw serves four, and a byte of memory. That
    rounds p to a multiple of 1/65536: 0.1 becomes 0.100006.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p):
            return input
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        bits = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        uniform = bits.view(torch.int16)[: input.numel()].view(input.shape)  # -32768 to 32767
        keep = torch.ge(uniform, dropped - 2**15, out=uniform).to(torch.uint8)
        return (input * keep).mul_(2**16 / (2**16 - dropped))


def place(reader: Reader, device: torch.device) -> Reader:
    """Move a reader to the device, in the form that is faster there."""
    for module in reader.modules():
        if device.type == "cpu" and type(module) is nn.Dropout:
            module.__class__ = CpuDropout
    return reader.to(device)
