"""Boils tensors down to what a journal can hold."""

from __future__ import annotations

import functools
import zlib

import torch
from torch import Tensor

from instep._check.journal import Summary
from instep._tensors import checksum, packing
from instep._torch.ddp import flatten
from instep._torch.tensors import plain_parts

_COLUMNS, _SKETCH = 256, 16


def digest(tensor: Tensor) -> int:
    """Equal for equal bits."""
    tensor = tensor.detach()
    return checksum.of_groups([[tensor.coalesce() if tensor.is_sparse else tensor]])[0]


def digest_all(nest: object) -> int | None:
    """Of the tensors in arguments or results, also those in the fields of a plain object."""
    leaves = flatten(nest)[0]
    fields = [getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, Tensor | torch.nn.Module | type)]
    tensors = [
        leaf
        for leaf in (*leaves, *flatten(fields)[0])
        if type(leaf) is Tensor and not (leaf.is_nested or leaf.is_meta or leaf.is_quantized)
    ]
    texts = [zlib.crc32(leaf.encode(errors="replace")) for leaf in leaves if isinstance(leaf, str)]
    return checksum.fold([*map(digest, tensors), *texts]) if tensors else None


@functools.cache
def _signs(rows: int, columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(rows)  # the script's own generator must not move
    return torch.randint(2, (rows, columns), generator=generator, device="cpu").to(device, torch.float32) * 2 - 1


def summarise(tensor: Tensor) -> Summary:
    """The sketch is a random projection, which keeps distances to within about a quarter."""
    values = tensor.detach()
    values = values if type(values) is Tensor else plain_parts(values)[0]
    values = packing.as_real(packing.plain(values.to_dense()).view(-1)).float()
    rows, rest = divmod(values.numel(), _COLUMNS)
    with torch.autocast(values.device.type, enabled=False):
        folded = _signs(rows, 1, values.device).T @ values[: rows * _COLUMNS].view(rows, _COLUMNS)
        folded[0, :rest] += values[rows * _COLUMNS :]
        sketch = folded @ _signs(_COLUMNS, _SKETCH, values.device) / _SKETCH**0.5
    return Summary(digest=digest(tensor), sketch=sketch[0].tolist())
