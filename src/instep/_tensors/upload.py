"""Copies a temporary CPU tensor to a device."""

from __future__ import annotations

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor that the caller is about to free to a device, where possible without waiting for that device.

    CUDA has read pageable memory by the time that a non-blocking copy returns. MPS reads it later, and gets garbage.
    """
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
