"""Finds a module's parameters and buffers, and notices when they change.

Nothing is stored on the module, and no module is kept alive. A container may be dropped while its
contents train on, as in `replicate(nn.ModuleList([a, b]))`, so a collected module leaves a ghost
that still leads to whatever outlives it. Ranks collect at different moments, so collection never
changes the specs: a collected parameter keeps its place, and is None.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from instep._protocol.agreed import ParameterSpec
from instep._tensors.kinds import LayoutSnapshot, dtype_name, form, is_lazy, is_ordinary
from instep._torch.tensors import in_functional_call, module_tables, transient_buffer_names


def describe(names: list[str], parameter: Tensor, place: str) -> ParameterSpec:
    words, lazy = form(parameter), is_lazy(parameter)
    dtype = (None if lazy else parameter.grad_dtype) or parameter.dtype
    if dtype != parameter.dtype:
        words += f", with {dtype_name(dtype)} gradients"
    if names[1:]:
        words += f", tied to {', '.join(names[1:])}"
    order = None
    if is_ordinary(parameter) and not parameter.is_contiguous():
        order = tuple(sorted(range(parameter.dim()), key=parameter.stride().__getitem__, reverse=True))
    return ParameterSpec(
        names[0], None if lazy else tuple(parameter.shape), dtype_name(dtype), dtype.itemsize, words, place, order
    )


class _Handle:
    """Strong while the parameter's module lives, since `swap_tensors` refuses a weakly held tensor."""

    __slots__ = ("_held",)

    def __init__(self, parameter: Tensor) -> None:
        self._held: Tensor | weakref.ref[Tensor] = parameter

    def get(self) -> Tensor | None:
        held = self._held
        return held() if isinstance(held, weakref.ref) else held

    def weaken(self, on_death: Callable[[object], None]) -> None:
        if (parameter := self.get()) is not None:
            self._held = weakref.ref(parameter, on_death)


class _ModuleReference(weakref.ref[nn.Module]):
    """Brings the module's parameters to the callback for its death."""

    __slots__ = ("parameters",)
    parameters: dict[str, _Handle]


@dataclass(slots=True)
class _Node:
    module: weakref.ref[nn.Module]
    parameters: dict[str, _Handle]
    children: dict[str, _Node] = field(default_factory=dict)


@dataclass
class _Found:
    """What one walk saw."""

    modules: list[nn.Module] = field(default_factory=list)
    parameters: dict[str, _Handle] = field(default_factory=dict)
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]] = field(default_factory=dict)
    transient: set[str] = field(default_factory=set)
    has_ghosts: bool = False
    has_plain_tensors: bool = False


def _contents(modules: list[nn.Module]) -> tuple[list[int], list[str]]:
    """Changes when a module gains, loses or exchanges a parameter or a child, or gains a buffer."""
    members: list[object] = []
    buffer_names: list[str] = []
    for parameters, buffers, children in map(module_tables, modules):
        members += parameters.values()
        if children:
            members += children.values()
        if buffers:
            buffer_names += buffers.keys()
    return list(map(id, members)), buffer_names


class ModuleScan:
    def __init__(self, root: nn.Module, ignores: Callable[[str], bool]) -> None:
        self.root = weakref.ref(root)
        self.specs: list[ParameterSpec] = []  # sorted by name
        self.ids: frozenset[int] = frozenset()
        self.devices: dict[str, torch.device] = {}  # by place
        self.new: set[str] = set()  # made, replaced or resized, and not yet compared between the ranks
        self.replaced = WeakIdKeyDictionary()  # parameters that were exchanged for new ones, with their old names
        self.ignored: frozenset[int] = frozenset()  # the ids of parameters that are local on purpose
        self.outdated = True
        self.walks = 0
        self._ignores = ignores
        self._top: _Node | None = _Node(self.root, {})
        self._found = _Found()
        self._handles: list[_Handle] = []
        self._parameters: list[Tensor | None] | None = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._contents = _contents([])
        self._snapshot = LayoutSnapshot([])
        self.refresh()

    def parameters(self) -> list[Tensor | None]:
        """Give the parameters, one for each spec."""
        cached = self._parameters
        return [handle.get() for handle in self._handles] if cached is None else cached

    def buffers(self, transient: bool = False) -> dict[str, Tensor]:
        found, named = self._found, {}
        for name, (reference, key) in found.buffers.items():
            if (transient or name not in found.transient) and (module := reference()) is not None:
                table = module_tables(module)[1]
                if key in table and table[key] is not None:
                    named[name] = table[key]
        return named

    @property
    def has_buffers(self) -> bool:
        return bool(self._found.buffers)

    def buffer_places(self) -> Mapping[str, tuple[weakref.ref[nn.Module], str]]:
        """Give each buffer's module, and its key there."""
        return self._found.buffers

    def is_cache(self, buffer: str) -> bool:
        return buffer in self._found.transient

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def buffer_owners(self) -> list[nn.Module | None]:
        """While the caller holds these, no buffer is collected."""
        return [reference() for reference, _ in self._found.buffers.values()]

    def note_compared(self) -> None:
        self.new.clear()

    def forget(self) -> None:
        """Let go of the model. From now on, every parameter is None."""
        self._top, self._found, self._handles, self._modules = None, _Found(), [], []
        self._parameters, self.ids, self.outdated = [None] * len(self.specs), frozenset(), False
        self.walks += 1

    def refresh(self, thoroughly: bool = False) -> bool:
        """Bring everything up to date, and say whether that took a walk."""
        if self._top is None or not (thoroughly or self._has_changed()):
            return False
        self.outdated = False
        found = _Found()
        top = self._visit(self._top.module(), self._top, "", found, ())
        if found.has_plain_tensors and self._modules and in_functional_call():
            return False
        self._adopt(found)
        self._top, self._found, self.walks = top, found, self.walks + 1
        self._modules, self._contents = [weakref.ref(m) for m in found.modules], _contents(found.modules)
        found.modules = []
        return True

    def _has_changed(self) -> bool:
        modules = [reference() for reference in self._modules]
        parameters = self.parameters()
        # Read after the lists are made: they keep alive whatever was alive then.
        if self.outdated or _contents(modules) != self._contents:  # type: ignore[arg-type]
            return True
        if len(self.ids) < len(parameters):
            parameters = [parameter for parameter in parameters if parameter is not None]
        return not self._snapshot.matches(parameters)  # type: ignore[arg-type]

    def _visit(
        self, module: nn.Module | None, before: _Node | None, prefix: str, found: _Found, path: tuple[int, ...]
    ) -> _Node:
        earlier = before.children if before else {}
        if module is None:
            assert before is not None
            found.has_ghosts = True
            node = _Node(before.module, before.parameters)
            children = {key: child.module() for key, child in earlier.items()}
        else:
            node = self._read(module, before, prefix, found)
            path = (*path, id(module))
            table = module_tables(module)[2]
            children = {key: child for key, child in table.items() if child is not None and id(child) not in path}
        found.parameters.update((prefix + key, handle) for key, handle in node.parameters.items())
        for key, child in children.items():
            node.children[key] = self._visit(child, earlier.get(key), f"{prefix}{key}.", found, path)
        return node

    def _read(self, module: nn.Module, before: _Node | None, prefix: str, found: _Found) -> _Node:
        parameters, buffers, _ = module_tables(module)
        handles = {}
        for key, tensor in parameters.items():
            if tensor is None:
                continue
            found.has_plain_tensors |= not isinstance(tensor, nn.Parameter)
            if isinstance(tensor, nn.Parameter) or tensor.is_leaf:
                handles[key] = _Handle(tensor)
            elif before is not None and key in before.parameters:
                handles[key] = before.parameters[key]  # fast weights stand in for it just now
        reference = _ModuleReference(module, self._module_died)
        reference.parameters = handles
        node = _Node(reference, handles)
        found.modules.append(module)
        for key, _ in buffers.items():
            if not self._ignores(prefix + key):
                found.buffers[prefix + key] = weakref.ref(module), key
        found.transient.update(prefix + key for key in transient_buffer_names(module))
        return node

    is_exiting = staticmethod(sys.is_finalizing)  # by then this module's own names may be gone

    def _module_died(self, reference: _ModuleReference) -> None:
        if self._top is not None and not self.is_exiting():
            self.outdated, self._parameters = True, None
            for handle in reference.parameters.values():
                handle.weaken(self._parameter_died)

    def _parameter_died(self, _: object) -> None:
        self.outdated = self._top is not None

    def _adopt(self, found: _Found) -> None:
        old = {spec.name: (spec, p) for spec, p in zip(self.specs, self.parameters(), strict=True)}
        alive = {name: handle.get() for name, handle in sorted(found.parameters.items())}
        ties: dict[int, list[str]] = {}
        for name, parameter in alive.items():
            if parameter is not None:
                ties.setdefault(id(parameter), []).append(name)
        specs = {name: old[name][0] for name, parameter in alive.items() if parameter is None and name in old}
        # Devices of collected parameters still count, or the others would be renumbered.
        places = {self.devices[spec.place]: spec.place for spec in specs.values()}
        for names in ties.values():
            parameter = alive[names[0]]
            if parameter is None or any(map(self._ignores, names)):
                continue
            if (device := parameter.device) not in places:
                alike = sum(other.type == device.type for other in places)
                places[device] = f"{device.type} #{alike + 1}" if alike else device.type
            spec = specs[names[0]] = describe(names, parameter, places[device])
            old_spec, predecessor = old.get(spec.name, (spec, None))
            if predecessor is not parameter or old_spec.shape != spec.shape:
                self.new.add(spec.name)
            if predecessor is not None and id(predecessor) not in ties and id(parameter) not in self.ids:
                self.replaced[predecessor] = spec.name
            if self.replaced:
                self.replaced.pop(parameter, None)
        self.specs = [specs[name] for name in sorted(specs)]
        self.devices = {place: device for device, place in places.items()}
        self.new &= specs.keys()
        self._handles = [found.parameters[spec.name] for spec in self.specs]
        parameters = [alive[spec.name] for spec in self.specs]
        self._parameters = None if found.has_ghosts else parameters
        living = [parameter for parameter in parameters if parameter is not None]
        self.ids, self._snapshot = frozenset(map(id, living)), LayoutSnapshot(living)
        self.ignored = frozenset(ties) - self.ids
