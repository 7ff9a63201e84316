"""On a CPU torch draws each element's fate by itself, on one thread. Here one 64-bit draw decides four."""

import torch
from torch import Tensor, nn

LEVELS = 2**16


def cpu_dropout(values: Tensor, rate: float) -> Tensor:
    if not (dropped := min(round(rate * LEVELS), LEVELS - 1)):
        return values
    draws = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - LEVELS // 2
    return (values * kept.view(torch.uint8)).mul_(LEVELS / (LEVELS - dropped))  # bytes cast ten times as fast as bools


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return cpu_dropout(input, self.p) if self.training else input
