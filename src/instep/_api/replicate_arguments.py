"""Checks the arguments of `replicate`, some of which the drop-in takes too."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast, get_args

import torch
from torch import nn

from instep._engine.model.replica import matches_pattern
from instep._protocol.agreed import BufferRule, OnDrift
from instep._tensors.kinds import dtype_name
from instep._torch.tensors import without_compile_prefix
from instep._utils.argument_checks import describe_type
from instep._utils.errors import ArgumentError, ArgumentTypeError


def checked_on_drift(name: str, value: Any) -> OnDrift:
    if value not in get_args(OnDrift):
        raise ArgumentError(f"{name} is {value!r}.\nUse one of {', '.join(map(repr, get_args(OnDrift)))}.")
    return cast(OnDrift, value)


def reduce_dtype_name(dtype: object) -> str:
    """Check `reduce_dtype`, and return its name, which is empty for None."""
    fix = "Pass torch.bfloat16, torch.float16, torch.float32 or None."
    if dtype is None:
        return ""
    if not isinstance(dtype, torch.dtype):
        raise ArgumentTypeError(f"reduce_dtype is {describe_type(dtype)}.\n{fix}")
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ArgumentError(f"reduce_dtype is {dtype}, in which no mean can be taken.\n{fix}")
    return dtype_name(dtype)


def environment_allows_overlap() -> bool:
    """Read INSTEP_OVERLAP, which takes the place of `overlap=` for scripts that never call `replicate`."""
    setting = os.environ.get("INSTEP_OVERLAP") or "1"
    if setting not in ("0", "1"):
        raise ArgumentError(f"INSTEP_OVERLAP is {setting!r}.\nSet it to 0 or 1, or leave it unset.")
    return setting == "1"


def positive_or_none(name: str, value: object, unit: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a number of {unit}, or None.")
    if not 0 < value < math.inf:
        raise ArgumentError(f"{name} is {value}.\nPass a positive, finite number of {unit}, or None.")
    return float(value)


def ignore_predicate(module: nn.Module, ignore: Iterable[str]) -> Callable[[str], bool]:
    """Check `ignore`, and return a function that says whether a parameter's or buffer's name matches it."""
    patterns = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    for pattern in patterns:
        _check_pattern("ignore", pattern, [name for name, _ in named], "parameter or buffer")
    return lambda name: any(matches_pattern(pattern, name) for pattern in patterns)


def checked_buffer_rules(
    module: nn.Module, buffers: Mapping[str, BufferRule] | None
) -> tuple[tuple[str, BufferRule], ...]:
    """Check `buffers`, and return its pairs of pattern and rule."""
    if not isinstance(buffers, Mapping | None):
        raise ArgumentTypeError(f"buffers is {describe_type(buffers)}.\nPass a dict, such as {{'count': 'sum'}}.")
    named, rules = dict(module.named_buffers(remove_duplicate=False)), tuple((buffers or {}).items())
    for pattern, rule in rules:
        _check_pattern("buffers", pattern, list(named), "buffer")
        if rule not in get_args(BufferRule):
            raise ArgumentError(
                f"the rule for {pattern!r} is {rule!r}.\nUse one of {', '.join(map(repr, get_args(BufferRule)))}."
            )
    for name, buffer in named.items():
        matched = next((rule for pattern, rule in rules if matches_pattern(pattern, name)), None)
        if matched and (buffer.dtype == torch.bool if matched in ("sum", "mean") else buffer.is_complex()):
            raise ArgumentError(f"{name} is {buffer.dtype}, which has no {matched}.\nGive it another rule or dtype.")
    return rules


def _check_pattern(argument: str, pattern: object, names: list[str], noun: str) -> None:
    """Raise unless the pattern matches one of the names, and suggest what may have been meant."""
    if not isinstance(pattern, str):
        raise ArgumentTypeError(
            f"{argument} holds a {type(pattern).__name__}.\nPass names or glob patterns, as strings."
        )
    if any(matches_pattern(pattern, name) for name in names):
        return
    plain, names = without_compile_prefix(pattern), list(map(without_compile_prefix, names))
    is_submodule = any(name.startswith(f"{plain}.") for name in names)
    close = [f"{plain}.*"] if is_submodule else difflib.get_close_matches(plain, names, 1)
    hint = f"Did you mean {close[0]!r}?" if close else "Use the names that named_parameters() or named_buffers() gives."
    raise ArgumentError(f"the {argument} pattern {pattern!r} matches no {noun}.\n{hint}")
