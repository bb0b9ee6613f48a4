"""Shows which modules `load_state_dict` has written to. A hook would be stored on the module, and in its pickles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from instep._torch.requirements import refuse_torch


def intercept_loading(after: Callable[[nn.Module, set[str]], None]) -> None:
    """`after` gets each module, and the keys of its own that the checkpoint had."""
    load, probe, probed = nn.Module._load_from_state_dict, nn.Module(), []

    def watched(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        load(module, state, prefix, *args, **kwargs)
        if module is probe:
            probed.append(True)
        after(module, {key for key in module._buffers if prefix + key in state})

    nn.Module._load_from_state_dict = watched  # type: ignore[method-assign,assignment]
    probe.load_state_dict({})
    if not probed:
        refuse_torch("does not let instep see load_state_dict")
