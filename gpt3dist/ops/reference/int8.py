"""W8A8 with one scale for each run of inputs, so that an outlier spoils only its own run."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Weight

INT8_RUN = 64  # inputs that share a scale


def run_length(chunk: int, run: int) -> int:
    """A run never crosses a row-parallel layer's chunks, so no scale depends on the degree."""
    return chunk if chunk % run else run


def quantize_runs(x: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """[rows, width] as int8 [rows, runs, run], padded with zeros, and fp32 scales [rows, runs]."""
    x = _in_runs(x.float(), run)
    scale = x.abs().amax(-1) / 127
    return (x / scale.clamp_min(1e-30)[..., None]).round().to(torch.int8), scale


def _in_runs(x: Tensor, run: int) -> Tensor:
    runs = -(-x.shape[1] // run)
    return F.pad(x, (0, runs * run - x.shape[1])).reshape(len(x), runs, run)


class Int8Matrix(nn.Module):
    values: Tensor  # int8 [out, runs, run]
    scales: Tensor  # fp32 [out, runs]

    def __init__(self, parts: Sequence[Weight], chunk: int, device: torch.device) -> None:
        super().__init__()
        self.run = run_length(chunk, INT8_RUN)
        values, scales = zip(*(self._quantize(part, device) for part in parts), strict=True)
        self.register_buffer("values", torch.cat(values))
        self.register_buffer("scales", torch.cat(scales))

    def forward(self, x: Tensor) -> Tensor:
        values, scales = quantize_runs(x, self.run)
        weight = self.values * self.scales[..., None]
        return F.linear((values * scales[..., None]).flatten(1), weight.flatten(1))

    def _quantize(self, weight: Weight, device: torch.device) -> tuple[Tensor, Tensor]:
        values = to_torch(weight.values).to(device)
        if weight.format == "float":
            return quantize_runs(values, self.run)
        values = _in_runs(values, self.run)
        return values, to_torch(weight.scales).to(device).expand(values.shape[:2])
