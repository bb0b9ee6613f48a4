"""Recognises ordinary dense tensors, and those among them that are tied."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def is_dense(value: Any) -> bool:
    """Say whether it is a strided, unquantized `Tensor` or `Parameter`, and of no subclass."""
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized


def memory_key(tensor: Tensor) -> object:
    """Return a key that is equal for tensors that view the same memory in the same way, as tied weights do."""
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype
