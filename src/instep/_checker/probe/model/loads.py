"""Records each `load_state_dict`, and reports one that matched nothing because of the prefix `module.`."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from instep._checker.probe import summaries
from instep._checker.probe.model import wrappers
from instep._checker.probe.recorder import here, recorder
from instep._torch.pytree import tree_flatten
from instep._utils.monkey_patching import monkey_patch


def _bare(key: str) -> str:
    return ".".join(name for name in key.split(".") if name != "module")


def _check_prefix(state: Mapping[str, Any], missing: list[str], unexpected: list[str]) -> None:
    offered = {_bare(key): key for key in unexpected}
    if len(unexpected) >= len(state) and (wanted := [key for key in missing if _bare(key) in offered]):
        detail = f"the model wants {wanted[0]!r}, and the checkpoint has {offered[_bare(wanted[0])]!r}"
        recorder.report("prefix", here(), wanted, detail)


def _is_a_side_model(target: object) -> bool:
    """Say whether this is a model beside the wrapped ones, such as a copy in which one rank evaluates."""
    holders = wrappers.holders()
    return isinstance(target, nn.Module) and bool(holders) and holders.keys().isdisjoint(map(id, target.parameters()))


def _digest(state: dict[str, Any]) -> int:
    numbers = [leaf for leaf in tree_flatten(state)[0] if isinstance(leaf, int | float)]
    return zlib.crc32(repr([summaries.digest_all(state), numbers]).encode())


def _watch(kind: type, what: str) -> None:
    @monkey_patch(kind, "load_state_dict")
    def load(original: Any, target: object, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = original(target, state_dict, *args, **kwargs)
        with recorder.probing():
            if not _is_a_side_model(target):
                recorder.write("load", what=what, digest=_digest(dict(state_dict)), line=here())
            if kind is nn.Module:
                _check_prefix(state_dict, result.missing_keys, result.unexpected_keys)
        return result


def install() -> None:
    for kind, what in ((nn.Module, "model"), (Optimizer, "optimizer"), (LRScheduler, "scheduler")):
        _watch(kind, what)
