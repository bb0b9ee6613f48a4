"""Refuses `batch.backward` on a model in torch's own DDP, which would average the parts' sum, or not sync it at all."""

from __future__ import annotations

from torch import Tensor, nn

from instep._engine.runtime import runtime
from instep._torch.autograd import graph_leaves
from instep._torch.stock_ddp import wrapped_parameter_ids
from instep._torch.tensors import identity_tokens
from instep._utils.errors import RefusalError

_in_no_wrapper: dict[int, object] = {}  # identity tokens, so that the slow search is made once for a parameter


def refuse_stock_ddp(loss: Tensor, input_ids: frozenset[int] | None) -> None:
    """Raise if this loss's backward pass would give a gradient to a parameter that only stock DDP syncs."""
    replicated = frozenset[int]().union(*(replica.scan.ids for replica in runtime.replicas()))
    leaves = [leaf for leaf in graph_leaves([loss]) if isinstance(leaf, nn.Parameter) and id(leaf) not in replicated]
    trained = [leaf for leaf in leaves if input_ids is None or id(leaf) in input_ids]
    pairs = zip(trained, identity_tokens(trained), strict=True)
    unknown = {id(leaf): token for leaf, token in pairs if id(token) not in _in_no_wrapper}
    if unknown and not wrapped_parameter_ids().isdisjoint(unknown):
        raise RefusalError(
            "batch.backward was called on a model in torch's own DistributedDataParallel, which would not give it the "
            "whole batch's gradient.\nCall instep.replicate(model) in place of that wrapper. If a framework makes the "
            "wrapper, call instep.patch() before it does, or start the script with `instep run`."
        )
    _in_no_wrapper.update((id(token), token) for token in unknown.values())
