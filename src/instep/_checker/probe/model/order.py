"""Records the order of a model's parameters as DDP receives them, and the line that made each."""

from __future__ import annotations

import weakref

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from instep._checker.journal import Line
from instep._checker.probe.recorder import here, recorder

_made_at: weakref.WeakKeyDictionary[nn.Module, Line] = weakref.WeakKeyDictionary()


def write(model: nn.Module, members: list[int]) -> None:
    line = here()
    places = {
        name: _made_at.get(model.get_submodule(name.rpartition(".")[0]), line)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    recorder.write("order", members=members, places=places)


def install() -> None:
    def remember_line(module: nn.Module, *_: object) -> None:
        _made_at[module] = here()

    register_module_parameter_registration_hook(remember_line)
