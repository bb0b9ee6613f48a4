"""Finds the user's module inside `torch.compile` and instep's own wrappers."""

from __future__ import annotations

from torch import nn

from instep._torch.tensors import unwrap_compiled
from instep._utils.argument_checks import describe_type
from instep._utils.errors import ArgumentTypeError


class InstepWrapper:
    """Marks instep's own wrappers. The public functions act on the `module` inside."""

    module: nn.Module


def unwrapped(module: object, name: str) -> nn.Module:
    """Return the module inside all wrappers. `name` is the public function that was given `module`."""
    if not isinstance(module, nn.Module):
        raise ArgumentTypeError(
            f"instep.{name} takes a torch.nn.Module, but got {describe_type(module)}.\n"
            "Pass the model itself. Loose parameters can go in an nn.ParameterList."
        )
    module = unwrap_compiled(module)
    return unwrapped(module.module, name) if isinstance(module, InstepWrapper) else module
