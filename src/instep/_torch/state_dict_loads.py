"""Reports which buffers `load_state_dict` loads. A hook could too, but would end up in the module's pickles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from instep._torch.requirements import refuse_torch


def intercept_load_state_dict(after: Callable[[nn.Module, set[str]], None]) -> None:
    """After each module is loaded, call `after` with it and the names of its own buffers that the state dict had."""
    load, probe, probed = nn.Module._load_from_state_dict, nn.Module(), []

    def load_and_report(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        load(module, state, prefix, *args, **kwargs)
        if module is probe:
            probed.append(True)
        after(module, {key for key in module._buffers if prefix + key in state})

    nn.Module._load_from_state_dict = load_and_report  # type: ignore[method-assign,assignment]
    probe.load_state_dict({})
    if not probed:
        refuse_torch("does not let instep see load_state_dict")
