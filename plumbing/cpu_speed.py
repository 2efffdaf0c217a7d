"""Faster, leaner dropout on a CPU, and memory that is kept between steps.

PyTorch's own dropout draws a whole random number for each element, on one thread, and keeps its
mask as floats.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bert import Attention


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, which must then zero them again every step."""
    if platform.libc_ver()[0] == "glibc":
        M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


def keep_few_kernels(precision: str, rows: int) -> None:
    """Stop memory, and the time spent finding it, from creeping up over a run.

    torch's GELU is oneDNN's, which compiles a kernel for each number of tokens and keeps the last
    1,024. Each lies where its step had room, and so cuts the freed memory into ever smaller pieces.
    In fp32 none is worth keeping. In bf16 the matrix products are oneDNN's too, and every layer
    needs the same ones again. So there is room for those of one pass: attention's for each of its
    `rows`, and the linear layers'. The limits are read once, so this must come before any pass.
    """
    kernels = 0 if precision == "fp32" else 8 * rows + 32
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(kernels))
    if kernels:  # torch keeps their descriptions in a cache of its own, whose size cannot be 0
        os.environ.setdefault("LRU_CACHE_CAPACITY", str(kernels))


def draw_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """Which elements dropout keeps, in a byte each, and the factor that restores their mean.

    An element takes 16 random bits, so that one draw from the generator serves four. That
    rounds p to a multiple of 1/65536: 0.1 becomes 0.100006.
    """
    dropped = min(round(p * 2**16), 2**16 - 1)
    bits = torch.empty((like.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    uniform = bits.view(torch.int16)[: like.numel()].view(like.shape)  # -32768 to 32767
    keep = torch.ge(uniform, dropped - 2**15, out=uniform).to(torch.uint8)
    return keep, 2**16 / (2**16 - dropped)


def apply_mask(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    return keep.to(x.dtype).mul_(x).mul_(scale)


class Dropout(torch.autograd.Function):
    """Keeps one byte an element for the backward pass, where autograd would keep four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        keep, ctx.scale = draw_mask(x, p)
        ctx.save_for_backward(keep)
        dropped: Any = apply_mask(x, keep, ctx.scale)
        if x.dim() == 3:  # attention's weights; see `forgetful`
            dropped.recipe = x.detach(), keep, ctx.scale
        return dropped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return apply_mask(grad, keep, ctx.scale), None


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return Dropout.apply(input, self.p) if self.training and self.p else input


def forgetful(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The same function, but what it drops out is made again for the backward pass, not kept.

    Attention's dropped weights are large, and the softmax keeps what they are made from anyway.
    """

    def pack(saved: Tensor) -> Any:
        whole = saved if saved._base is None else saved._base
        alike = whole.shape == saved.shape and whole.stride() == saved.stride()
        return getattr(whole, "recipe", saved.detach()) if alike else saved.detach()

    def unpack(packed: Any) -> Tensor:
        return apply_mask(*packed) if isinstance(packed, tuple) else packed

    def wrapped(*inputs: Any) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return function(*inputs)

    return wrapped


def speed_up(model: nn.Module) -> None:
    """Put CpuDropout in the place of each nn.Dropout. Neither holds weights."""
    keep_freed_memory()
    for parent in list(model.modules()):
        if isinstance(parent, Attention):
            parent.forward = forgetful(parent.forward)  # type: ignore[method-assign]
        for name, module in parent.named_children():
            if isinstance(module, nn.Dropout):
                setattr(parent, name, CpuDropout(module.p).train(module.training))
