"""Speed machinery. It changes how long a step takes, not what it computes: skip it freely.

The largest saving, no work on padding, is bert.Layout. What is left depends on the device:

    CPU   Arithmetic is the cost. Attention drops its padding too, and dropout draws fewer bits.
    GPU   Half precision; and, on request, CUDA graphs, which launch a whole pass at once.

Nothing here needs Triton, flash attention or a compiler.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bert import Attention, Bert, Layout
from data import Batch


def precision(device: torch.device) -> torch.dtype:
    """bf16 on GPUs that have it, fp16 (which needs a scaled loss) on older ones, else fp32."""
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def autocast(device: torch.device) -> torch.autocast:
    # Each weight is used once in a pass, so a cache of casts saves nothing; graphs forbid it.
    dtype = precision(device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


# ---- CPU ----


def dropout(x: Tensor, p: float) -> Tensor:
    """Dropout on 16 random bits an element, so that one draw from the generator serves four.

    p is rounded to a multiple of 1/65536: 0.1 becomes 0.100006.
    """
    dropped = min(round(p * 2**16), 2**16 - 1)
    if dropped == 0:
        return x
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    uniform = bits.view(torch.int16)[: x.numel()].view(x.shape)  # -32768 to 32767
    keep = torch.ge(uniform, dropped - 2**15, out=uniform).to(x.dtype)
    return x * keep.mul_(2**16 / (2**16 - dropped))


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class RowAttention(Attention):
    """Attention one row at a time: no padding, no mask, and scores that fit in the cache."""

    def forward(self, qkv: Tensor, layout: Layout) -> Tensor:
        rows = []
        for row in qkv.split(layout.mask.sum(dim=1).tolist()):  # (n, 3D)
            q, k, v = (t.transpose(0, 1) for t in row.unflatten(-1, (3, self.heads, -1)).unbind(1))
            if self.training:  # PyTorch's fused CPU kernel has no dropout
                weights = torch.softmax((q * q.shape[-1] ** -0.5) @ k.mT, dim=-1)  # (H, n, n)
                mixed = dropout(weights, self.p) @ v
            else:
                mixed = F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
            rows.append(mixed.transpose(0, 1))  # (n, H, d)
        return torch.cat(rows).flatten(1)


def accelerate(bert: Bert, device: torch.device) -> None:
    """On a CPU, swap in the modules above. They hold no weights, so checkpoints are unchanged."""
    if device.type != "cpu":
        return
    for parent in list(bert.modules()):
        for name, module in parent.named_children():
            if isinstance(module, nn.Dropout):
                setattr(parent, name, CpuDropout(module.p).train(module.training))
            elif isinstance(module, Attention):
                setattr(parent, name, RowAttention(module.heads, module.p).train(module.training))


# ---- GPU ----


def round_up(batch: Batch, positions: int) -> Batch:
    """The same batch in one of a few shapes: L a multiple of 128, and T of 256.

    The extra packed tokens are taken from the padding, so the mask already hides them.
    """
    extra = min(-batch.mask.shape[1] % 128, positions - batch.mask.shape[1])
    grids = ("ids", "segments", "mask", "context", "prior")
    batch = batch._replace(**{name: F.pad(getattr(batch, name), (0, extra)) for name in grids})
    used = batch.mask.flatten().clone()
    used[(~used).nonzero()[: -len(batch.slots) % 256, 0]] = True
    return batch._replace(slots=used.nonzero()[:, 0])


class Graphed:
    """`backward(batch, n)` recorded as a CUDA graph once for each shape, and replayed after.

    A graph is tied to addresses. So batches are copied into the tensors that it was recorded
    on, and gradients must be zeroed in place between steps, never set to None. Dropout still
    changes: a replay reads the generator's current state.
    """

    def __init__(self, backward: Callable[[Batch, int], Tensor], positions: int):
        self.backward, self.positions = backward, positions
        self.graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}
        self.stream = torch.cuda.Stream()
        # One pool for all shapes: only one graph runs at a time, and its result is copied out.
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch, n: int) -> Tensor:
        batch = round_up(batch, self.positions)
        key = (n, *(tensor.shape for tensor in batch))
        if key in self.graphs:
            graph, inputs, output = self.graphs[key]
            for recorded, new in zip(inputs, batch, strict=True):
                recorded.copy_(new, non_blocking=True)
            graph.replay()
            return output.clone()
        # A new shape. The warm-up that CUDA needs does this batch's work; recording does none.
        inputs, graph = batch.to(torch.device("cuda")), torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = self.backward(inputs, n)
        torch.cuda.current_stream().wait_stream(self.stream)
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
            output = self.backward(inputs, n)
        self.graphs[key] = graph, inputs, output
        return result
