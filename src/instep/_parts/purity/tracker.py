"""Tracks taint through one call of the user's function: each operator passes its inputs' taint on to what it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._parts.purity.taint import (
    PART_TAINT,
    UNTAINTED,
    HistoryTable,
    PartCall,
    StorageHistory,
    Taint,
    WriteRecord,
    covers_its_storage,
    storage_of,
)
from instep._torch.operators import (
    ArgumentAccess,
    Indexing,
    InterceptingMode,
    disable_dispatch_modes,
    in_summed_loss,
    operator_info,
    tensors_among,
)
from instep._torch.tensors import version_of
from instep._utils.user_code import user_line


class TaintTracker(InterceptingMode):
    """The dispatch mode that records the writes of one call in `table`.

    `before_collective` gets the ranks and the name of each collective that the call makes, and may raise.
    """

    def __init__(
        self, table: HistoryTable, call: PartCall, before_collective: Callable[[Collection[int], str], None]
    ) -> None:
        super().__init__(self._run_operator)
        self.table, self.call, self._before_collective = table, call, before_collective
        self._seed = torch.initial_seed()
        self._sources: dict[StorageHistory, Taint] = {}  # the taint of storages until this call overwrites them
        self._before_write: dict[StorageHistory, Callable[[], None]] = {}
        self._compiled_graph_line = ""  # where a compiled graph was called, while it runs on fake tensors

        # The findings, for `PurityCheck` to read after the call.
        self.leak_into_parameter: WriteRecord | None = None  # as through an optimizer inside the function
        self.self_updates: list[
            tuple[StorageHistory, WriteRecord]
        ] = []  # a line has updated its result of an earlier part
        self.updated_statistics: list[tuple[Tensor, str]] = []  # of norm layers that this call has not made or reset

    def taint_data(self, tensors: Iterable[Tensor]) -> None:
        """Mark these tensors as the part's data."""
        for tensor in tensors:
            if (history := self.table.find_or_add(tensor)) is None:
                continue
            if covers_its_storage(tensor):
                history.overwrite(WriteRecord(self.call, PART_TAINT, line=""))
                history.version = version_of(tensor)
            else:  # a view of the whole dataset, which any part may read
                self._sources[history] = PART_TAINT

    def taint_buffer(self, name: Hashable, buffer: Tensor) -> None:
        """Mark a buffer, so that `name` is in the taint of whatever is computed from its present value."""
        if (history := self.table.find_or_add(buffer)) is not None:
            self._sources[history] = Taint(buffers=frozenset([name]))

    def call_before_write(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        """Run `callback` once, just before an operator first writes to the tensor's storage."""
        if (history := self.table.find_or_add(tensor)) is not None:
            self._before_write[history] = callback

    def taint_of(self, tensor: Tensor, indexing: Indexing | None = None) -> Taint:
        """Return the taint that this call picks up by reading a tensor, or the elements that `indexing` selects."""
        if (history := self.valid_history(tensor)) is None:
            return UNTAINTED
        if indexing is not None and self._compiled_graph_line and history.has_partial_writes:
            return PART_TAINT  # a fake index does not show which elements are read
        taint = history.taint_for(self.call, tensor, indexing)
        if history in self._sources and not history.is_fully_written_by(self.call):
            return taint.union(self._sources[history])
        return taint

    def valid_history(self, tensor: Tensor) -> StorageHistory | None:
        """Return a tensor's history, which is first cleared if untracked code has written to the tensor since."""
        history = self.table.find(tensor)
        if history is None or history.version is None or self._compiled_graph_line:
            return history
        if version_of(tensor) > history.version:
            history.overwrite(history.full_write if history.is_fully_written_by(self.call) else None)
        return history

    @contextlib.contextmanager
    def in_compiled_graph(self, line: str) -> Iterator[None]:
        """Expect fake tensors in this block, and attribute all writes to the line that called the graph."""
        self._compiled_graph_line = line
        try:
            yield
        finally:
            self._compiled_graph_line = ""

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        info = operator_info(operator)
        if not info.moves_values:
            return operator(*args, **kwargs)
        if info.is_collective:
            self._before_collective(info.ranks(args, kwargs), f"torch.distributed's {info.name.strip('_')}")
        access = info.access(args, kwargs)
        taint = self._taint_of_inputs(access, first_argument=args[0] if args else None)
        versions = [self._prepare_write(tensor) for tensor in (*access.writes, *access.statistics)]

        result = operator(*args, **kwargs)

        line = self._compiled_graph_line or user_line()
        for tensor, version in zip(access.writes, versions, strict=False):
            write = self._new_record(tensor, taint, line, [tensor, *access.reads])
            self._record_in_place(tensor, access.indexing, write, version + 1)  # torch adds the 1 after this returns
        for tensor in access.statistics:
            if (history := self.valid_history(tensor)) is None or not history.is_fully_written_by(self.call):
                self.updated_statistics.append((tensor, line))
            self._record_in_place(tensor, None, WriteRecord(self.call, taint.union(self.taint_of(tensor)), line), 0)
        input_storages = set(map(storage_of, (*access.reads, *access.unread)))
        for tensor in tensors_among(result):
            if storage_of(tensor) not in input_storages and (history := self.table.find_or_add(tensor)) is not None:
                write = self._new_record(tensor, taint, line, access.reads)
                history.overwrite(write)
                self._after_write(history, write, version_of(tensor))
        return result

    def _taint_of_inputs(self, access: ArgumentAccess, first_argument: object) -> Taint:
        # Random numbers belong to the part, since each has a seed of its own, unless the function has set another.
        taint = PART_TAINT if access.is_random and torch.initial_seed() == self._seed else UNTAINTED
        indexing = None if access.writes else access.indexing
        for tensor in access.reads:
            taint = taint.union(self.taint_of(tensor, indexing if tensor is first_argument else None))
        return taint

    def _prepare_write(self, tensor: Tensor) -> int:
        """Run the tensor's callback from `call_before_write`, if it has one, and return its version."""
        if (history := self.valid_history(tensor)) is not None and history in self._before_write:
            with disable_dispatch_modes():
                self._before_write.pop(history)()
        return version_of(tensor)

    def _new_record(self, tensor: Tensor, taint: Taint, line: str, inputs: Sequence[Tensor]) -> WriteRecord:
        predecessor = None if taint.depends_on_part else self._predecessor(tensor, inputs)
        return WriteRecord(self.call, taint, line, predecessor, is_summed_loss=not tensor.dim() and in_summed_loss())

    def _predecessor(self, output: Tensor, inputs: Sequence[Tensor]) -> WriteRecord | None:
        """Find another part's write that the output is computed from, through an input of its shape and dtype."""
        for tensor in inputs:
            if (history := self.table.find(tensor)) is not None and (write := history.full_write) is not None:
                earlier = write.predecessor if write.call is self.call else write
                if earlier is not None and earlier.call.part != self.call.part and _are_alike(tensor, output):
                    return earlier
        return None

    def _record_in_place(self, tensor: Tensor, indexing: Indexing | None, write: WriteRecord, min_version: int) -> None:
        if isinstance(tensor, nn.Parameter):
            self.leak_into_parameter = self.leak_into_parameter or write.taint.leak
        has_fake_index = indexing is not None and self._compiled_graph_line
        if (history := self.table.find_or_add(tensor)) is not None and not has_fake_index:
            history.add_write(tensor, indexing, write)
            self._after_write(history, write, max(min_version, version_of(tensor)))

    def _after_write(self, history: StorageHistory, write: WriteRecord, version: int) -> None:
        history.version = version
        if write.predecessor is not None and write.predecessor.line == write.line:
            self.self_updates.append((history, write))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and not (first.is_nested or second.is_nested) and first.shape == second.shape
