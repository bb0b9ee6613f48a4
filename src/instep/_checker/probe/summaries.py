"""Reduces tensors to digests, sketches and excerpts that are small enough for a journal.

A sketch is a random projection to 16 numbers. It is linear, and keeps distances to within about a quarter.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from instep._checker.journal import InputExcerpt, TensorSummary
from instep._tensors import checksum, packing
from instep._tensors.kinds import is_plain_dense
from instep._torch.pytree import tree_flatten
from instep._torch.tensors import dense_components

Sketch = NDArray[np.float32]
_COLUMNS, _SKETCH = 256, 16
ZERO: Sketch = np.zeros(_SKETCH, np.float32)
_EXCERPTS, _EXCERPT_ROWS, _EXCERPT_COLUMNS = 3, 16, 32


def digest(tensor: Tensor) -> int:
    """Return a checksum of the tensor's bits."""
    tensor = tensor.detach()
    return checksum.of_groups([[tensor.coalesce() if tensor.is_sparse else tensor]])[0]


def tensors_in(pytree: object) -> list[Tensor]:
    """List the tensors of arguments or results, also those in the fields of a plain object."""
    leaves = tree_flatten(pytree)[0]
    fields = [getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, Tensor | torch.nn.Module | type)]
    return [
        leaf
        for leaf in (*leaves, *tree_flatten(fields)[0])
        if type(leaf) is Tensor and not (leaf.is_nested or leaf.is_meta or leaf.is_quantized)
    ]


def digest_all(pytree: object) -> int | None:
    """Return one checksum of a pytree's tensors and strings, or None if it has no tensor."""
    texts = [zlib.crc32(leaf.encode(errors="replace")) for leaf in tree_flatten(pytree)[0] if isinstance(leaf, str)]
    return checksum.combine([*map(digest, tensors), *texts]) if (tensors := tensors_in(pytree)) else None


def row_digests(tensors: Sequence[Tensor]) -> list[int]:
    """Return a digest of each sample of a batch, over all its fields."""
    fields = [each.detach().cpu() for each in tensors if is_plain_dense(each) and each.dim() and each.numel()]
    rows = [packing.as_bytes(each.contiguous()).view(len(each), -1).clone().numpy() for each in fields]
    return [zlib.crc32(b"".join(sample)) for sample in zip(*rows, strict=False)]


def excerpts(pytree: object) -> list[InputExcerpt]:
    """Take excerpts of the largest tensors, largest first."""
    batches = [one for one in tensors_in(pytree) if is_plain_dense(one) and one.dim() and one.numel()]
    found = []
    for tensor in sorted(batches, key=Tensor.numel, reverse=True)[:_EXCERPTS]:
        rows = tensor.detach()[:_EXCERPT_ROWS].real.unsqueeze(-1).flatten(1)
        # An odd stride does not keep to the edge of an image.
        rows = rows[:, :: rows.size(1) // _EXCERPT_COLUMNS | 1]
        found.append(InputExcerpt(tuple(tensor.shape), digest(tensor), rows.tolist()))
    return found


@functools.cache
def _signs(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return a fixed random matrix of ones and minus ones."""
    generator = torch.Generator().manual_seed(rows)  # the script's own RNG must not move
    return torch.randint(2, (rows, columns), generator=generator, device="cpu").to(device, torch.float32) * 2 - 1


def is_small(tensor: Tensor) -> bool:
    """Say whether a tensor is small enough to be stacked with others, since a call costs more than its work."""
    return is_plain_dense(tensor) and 0 < tensor.numel() <= 1 << 14


def _blocks(tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield groups of the tensors: their indices, and their values as the rows of a matrix."""
    alike: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if is_small(tensor):
            alike.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append(index)
        else:
            values = tensor.detach()
            values = values if type(values) is Tensor else dense_components(values)[0]
            yield [index], packing.materialised(values.to_dense()).view(1, -1)
    for indices in alike.values():
        yield indices, torch.stack([tensors[index] for index in indices]).reshape(len(indices), -1).cpu()


def _project(block: Tensor) -> Sketch:
    """Return the sketch of each row."""
    values = packing.as_real(block).float()
    count, (rows, rest) = len(values), divmod(values.size(1), _COLUMNS)
    with torch.autocast(values.device.type, enabled=False):
        folded = _signs(rows, 1, values.device).T @ values[:, : rows * _COLUMNS].reshape(count, rows, _COLUMNS)
        folded[:, 0, :rest] += values[:, rows * _COLUMNS :]
        return (folded[:, 0] @ _signs(_COLUMNS, _SKETCH, values.device) / math.sqrt(_SKETCH)).cpu().numpy()


def measure(tensors: Sequence[Tensor]) -> list[tuple[Sketch, float]]:
    """Return the sketch and the norm of each tensor."""
    found: dict[int, tuple[Sketch, float]] = {}
    for indices, block in _blocks(tensors):
        norms = torch.linalg.vector_norm(packing.as_real(block).float(), dim=1).tolist()
        found.update(zip(indices, zip(_project(block), norms, strict=True), strict=True))
    return [found[index] for index in range(len(tensors))]


def summarise(tensors: Sequence[Tensor]) -> list[TensorSummary]:
    found: dict[int, TensorSummary] = {}
    for indices, block in _blocks(tensors):
        first = tensors[indices[0]]
        digests = map(zlib.crc32, block.view(torch.uint8).numpy()) if is_small(first) else [digest(first)]
        found.update(zip(indices, map(TensorSummary, digests, map(bytes, _project(block))), strict=True))
    return [found[index] for index in range(len(tensors))]
