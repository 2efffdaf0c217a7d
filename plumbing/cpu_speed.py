"""Faster, leaner dropout on a CPU.

PyTorch's own dropout draws a whole random number for each element, on one thread, and keeps its
mask as floats.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bert import Attention, Layout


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
        if x.dim() == 3:  # attention's weights; see ForgetfulAttention
            dropped.recipe = x.detach(), keep, ctx.scale
        return dropped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return apply_mask(grad, keep, ctx.scale), None


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return Dropout.apply(input, self.p) if self.training and self.p else input


def pack(saved: Tensor) -> Any:
    whole = saved if saved._base is None else saved._base
    alike = whole.shape == saved.shape and whole.stride() == saved.stride()
    return getattr(whole, "recipe", saved.detach()) if alike else saved.detach()


def unpack(packed: Any) -> Tensor:
    return apply_mask(*packed) if isinstance(packed, tuple) else packed


class ForgetfulAttention(Attention):
    """Its dropped weights are not kept for the backward pass, but made again.

    They are large, and the softmax keeps what they are made from anyway.
    """

    def forward(self, qkv: Tensor, layout: Layout) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return super().forward(qkv, layout)


def speed_up(model: nn.Module) -> None:
    """Give each module the subclass above that stands for it. None adds weights or state."""
    faster = {nn.Dropout: CpuDropout, Attention: ForgetfulAttention}
    for module in model.modules():
        module.__class__ = faster.get(type(module), type(module))
