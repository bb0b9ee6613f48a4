"""Follows the marks through a compiled graph, by running its operators on tensors that have no values."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.purity.marks import Memory, storage_of
from instep._parts.purity.tracker import Tracker
from instep._torch.compiled_graphs import Graph, intercept_compiled_graphs, on_fake_tensors
from instep._torch.operators import tensors_among
from instep._torch.tensors import version_of
from instep._utils.errors import RefusalError, first_line
from instep._utils.user_code import user_line


def watch_compiled_graphs() -> None:
    runtime.hook_once("compiled graphs", lambda: intercept_compiled_graphs(Tracker, _follow))


def _follow(tracker: Tracker, traced: Graph, compiled: Graph, arguments: Sequence[Any]) -> Any:
    table, inputs = tracker.table, [each for each in arguments if isinstance(each, Tensor)]
    memories = [tracker.current(each) or table.find_or_add(each) for each in inputs]

    def run(fakes: list[Any]) -> list[Memory | None]:
        for fake, memory in zip((each for each in fakes if isinstance(each, Tensor)), memories, strict=True):
            _give(tracker, fake, memory)
        with tracker:
            outputs = traced(*fakes)
        return list(map(table.find, tensors_among(outputs)))

    try:
        with tracker.without_values(user_line()):
            of_outputs = on_fake_tensors(arguments, run)
    except RefusalError:
        raise
    except Exception as error:  # the real call may well succeed, and the check must not stop it
        logging.getLogger("instep").info("instep: the purity check cannot see into a graph: %s", first_line(error))
        of_outputs = []
    result = compiled(*arguments)
    outputs = tensors_among(result)
    for tensor, memory in zip(outputs, of_outputs, strict=False):
        if memory is not None and (storage := storage_of(tensor)) is not None:
            memory.move_to(storage)
            _give(tracker, tensor, memory)
    for tensor in (*inputs, *outputs):
        if (memory := table.find(tensor)) is not None and memory.version is not None:
            memory.version = version_of(tensor)
    return result


def _give(tracker: Tracker, tensor: Tensor, memory: Memory | None) -> None:
    if memory is not None and (storage := storage_of(tensor)) is not None:
        tracker.table.by_storage[storage] = memory
