"""Follows one call of a part's function. Each operator passes its inputs' marks on to what it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._parts.purity.marks import (
    CONSTANT,
    OF_A_PART,
    Call,
    Mark,
    Memory,
    Origin,
    Table,
    covers_its_storage,
    storage_of,
)
from instep._torch.operators import (
    Access,
    Indexing,
    OperatorWatch,
    is_in_a_summed_loss,
    operator_of,
    tensors_among,
    without_modes,
)
from instep._torch.tensors import version_of
from instep._utils.user_code import user_line


class Tracker(OperatorWatch):
    """A context in which operators are followed. `before_collective` gets their ranks and their name, and may raise."""

    def __init__(self, table: Table, call: Call, before_collective: Callable[[Collection[int], str], None]) -> None:
        super().__init__(self._run)
        self.table, self.call, self._before_collective = table, call, before_collective
        self.trained_on: Mark | None = None  # a leftover that has gone into a parameter, as through an inner optimizer
        self._seed = torch.initial_seed()
        self._sources: dict[Memory, Origin] = {}  # what the values that this call found there stand for
        self._before_write: dict[Memory, Callable[[], None]] = {}
        self.updates: list[tuple[Memory, Mark]] = []  # writes that one line has made from its own earlier result
        self.updated_statistics: list[tuple[Tensor, str]] = []  # of norm layers that this call has not made or reset
        self._compiled_at = ""  # the line, while a compiled graph is followed on tensors that have no values

    def add_data(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (memory := self.table.find_or_add(tensor)) is None:
                continue
            if covers_its_storage(tensor):
                memory.overwrite(Mark(self.call, OF_A_PART, ""))
                memory.version = version_of(tensor)
            else:  # a view of the whole dataset, which any part may read
                self._sources[memory] = OF_A_PART

    def add_buffer(self, name: Hashable, buffer: Tensor) -> None:
        """Have what depends on this buffer's present value say so."""
        if (memory := self.table.find_or_add(buffer)) is not None:
            self._sources[memory] = Origin(buffers=frozenset([name]))

    def call_before_write(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if (memory := self.table.find_or_add(tensor)) is not None:
            self._before_write[memory] = callback

    def origin_of(self, tensor: Tensor, indexing: Indexing | None = None) -> Origin:
        return CONSTANT if (memory := self.current(tensor)) is None else self._origin_in(memory, tensor, indexing)

    def current(self, tensor: Tensor) -> Memory | None:
        """Give its marks. They are void once code outside the checked passes has written it."""
        memory = self.table.find(tensor)
        if memory and memory.version is not None and not self._compiled_at and version_of(tensor) > memory.version:
            is_own = memory.whole is not None and memory.whole.call is self.call
            memory.overwrite(memory.whole if is_own else None)
        return memory

    def _origin_in(self, memory: Memory, tensor: Tensor, indexing: Indexing | None) -> Origin:
        if indexing is not None and self._compiled_at and len(memory.marks()) > (memory.whole is not None):
            return OF_A_PART  # which elements it reads is not known
        origin, whole = memory.origin_for(self.call, tensor, indexing), memory.whole
        is_as_found = memory in self._sources and (whole is None or whole.call is not self.call)
        return origin.merged(self._sources[memory]) if is_as_found else origin

    @contextlib.contextmanager
    def without_values(self, line: str) -> Iterator[None]:
        self._compiled_at = line
        try:
            yield
        finally:
            self._compiled_at = ""

    def _run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operator = operator_of(function)
        if not operator.moves_values:
            return function(*args, **kwargs)
        if operator.is_collective:
            self._before_collective(operator.ranks(args, kwargs), f"torch.distributed's {operator.name.strip('_')}")
        access = operator.access(args, kwargs)
        origin, first = self._origin_of_call(access), args[0] if args else None
        read_indexing = None if access.writes else access.indexing
        for tensor in access.reads:
            origin = origin.merged(self.origin_of(tensor, read_indexing if tensor is first else None))
        versions = [self._prepare_write(tensor) for tensor in (*access.writes, *access.statistics)]
        result = function(*args, **kwargs)
        line = self._compiled_at or user_line()
        for tensor, version in zip(access.writes, versions, strict=False):
            # Torch counts the write when this has returned.
            self._write(tensor, access.indexing, self._mark(tensor, origin, line, [tensor, *access.reads]), version + 1)
        for tensor in access.statistics:
            if (found := self.current(tensor)) is None or found.whole is None or found.whole.call is not self.call:
                self.updated_statistics.append((tensor, line))
            self._write(tensor, None, Mark(self.call, origin.merged(self.origin_of(tensor)), line), 0)
        given = set(map(storage_of, (*access.reads, *access.others)))
        for tensor in tensors_among(result):
            if storage_of(tensor) not in given and (memory := self.table.find_or_add(tensor)) is not None:
                memory.overwrite(mark := self._mark(tensor, origin, line, access.reads))
                self._note_written(memory, mark, version_of(tensor))
        return result

    def _origin_of_call(self, access: Access) -> Origin:
        # Each part has a seed of its own, unless the function has set another.
        return OF_A_PART if access.is_random and torch.initial_seed() == self._seed else CONSTANT

    def _prepare_write(self, tensor: Tensor) -> int:
        if (memory := self.current(tensor)) is not None and memory in self._before_write:
            with without_modes():
                self._before_write.pop(memory)()
        return version_of(tensor)

    def _mark(self, tensor: Tensor, origin: Origin, line: str, inputs: Sequence[Tensor]) -> Mark:
        predecessor = None if origin.is_of_a_part else self._predecessor(tensor, inputs)
        return Mark(self.call, origin, line, predecessor, is_a_summed_loss=not tensor.dim() and is_in_a_summed_loss())

    def _predecessor(self, tensor: Tensor, inputs: Sequence[Tensor]) -> Mark | None:
        for each in inputs:
            if (memory := self.table.find(each)) is not None and (mark := memory.whole) is not None:
                earlier = mark.predecessor if mark.call is self.call else mark
                if earlier is not None and earlier.call.part != self.call.part and _are_alike(each, tensor):
                    return earlier
        return None

    def _write(self, tensor: Tensor, indexing: Indexing | None, mark: Mark, least_version: int) -> None:
        if isinstance(tensor, nn.Parameter):
            self.trained_on = self.trained_on or mark.origin.leftover
        if (memory := self.table.find_or_add(tensor)) is not None and not (indexing and self._compiled_at):
            memory.write(tensor, indexing, mark)
            self._note_written(memory, mark, max(least_version, version_of(tensor)))

    def _note_written(self, memory: Memory, mark: Mark, version: int) -> None:
        memory.version = version
        if mark.predecessor is not None and mark.predecessor.line == mark.line:
            self.updates.append((memory, mark))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and not (first.is_nested or second.is_nested) and first.shape == second.shape
