"""Tracks taint through a graph of `torch.compile`, whose kernels no dispatch mode sees.

The graph's operators first run on fake tensors under the tracker. Then the compiled graph runs, and its outputs take
over the histories of the fake outputs.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts.purity.taint import StorageHistory
from instep._parts.purity.tracker import TaintTracker
from instep._torch.compiled_graphs import Graph, intercept_compiled_graphs, run_on_fake_tensors
from instep._torch.operators import tensors_among
from instep._torch.tensors import version_of
from instep._utils.errors import RefusalError, first_line
from instep._utils.user_code import user_line


def watch_compiled_graphs() -> None:
    runtime.hook_once("compiled graphs", lambda: intercept_compiled_graphs(TaintTracker, _run_tracked))


def _run_tracked(tracker: TaintTracker, traced: Graph, compiled: Graph, arguments: Sequence[Any]) -> Any:
    table, inputs = tracker.table, [each for each in arguments if isinstance(each, Tensor)]
    input_histories = [tracker.valid_history(tensor) or table.find_or_add(tensor) for tensor in inputs]

    def run_traced(fake_arguments: list[Any]) -> list[StorageHistory | None]:
        fake_inputs = (each for each in fake_arguments if isinstance(each, Tensor))
        for fake, history in zip(fake_inputs, input_histories, strict=True):
            table.share(history, fake)
        with tracker:
            fake_outputs = traced(*fake_arguments)
        return list(map(table.find, tensors_among(fake_outputs)))

    try:
        with tracker.in_compiled_graph(user_line()):
            output_histories = run_on_fake_tensors(arguments, run_traced)
    except RefusalError:
        raise
    except Exception as error:  # the real call may well succeed, and the check must not stop it
        logging.getLogger("instep").info("instep: the purity check cannot see into a graph: %s", first_line(error))
        output_histories = []
    result = compiled(*arguments)
    outputs = tensors_among(result)
    for tensor, history in zip(outputs, output_histories, strict=False):
        table.transfer(history, tensor)
    for tensor in (*inputs, *outputs):  # or else the real graph's writes would pass for those of untracked code
        if (history := table.find(tensor)) is not None and history.version is not None:
            history.version = version_of(tensor)
    return result
