"""Lists a model's parameters and buffers, and notices when the script changes them.

A script may add a layer, replace a head, tie weights or cast the model at any time, and torch tells nobody. So before
each backward pass, `ModuleScan.refresh` makes a cheap test: do the modules still hold the same objects, and have the
parameters the same shapes, dtypes and devices? Only if not does it walk the tree of modules again. The walk gives a
`ParameterSpec` for each parameter, which is what the ranks compare.

The scan stores nothing on the model, and keeps no module alive. But a container may be garbage-collected while its
contents train on, as in `replicate(nn.ModuleList([a, b]))`. So the scan keeps a tree of its own, in which the node of a
collected module still leads to the children and parameters that outlive it. The ranks collect garbage at different
moments, so that never changes the specs: a collected parameter keeps its position, and reads as None.
"""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from instep._protocol.agreed import ParameterSpec
from instep._tensors.kinds import LayoutSnapshot, describe_format, dtype_name, is_lazy, is_plain_dense
from instep._torch.tensors import in_functional_call, module_dicts, non_persistent_buffer_names

_values, _keys = operator.methodcaller("values"), operator.methodcaller("keys")  # a scripted module has no real dicts


class _ParameterReference:
    """Refers to a parameter strongly while its module lives, and weakly afterwards.

    It cannot always be weak, since `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
    """

    __slots__ = ("_target",)

    def __init__(self, parameter: Tensor) -> None:
        self._target: Tensor | weakref.ref[Tensor] = parameter

    def get(self) -> Tensor | None:
        target = self._target
        return target() if isinstance(target, weakref.ref) else target

    def weaken(self, on_collected: Callable[[object], None]) -> None:
        if (parameter := self.get()) is not None:
            self._target = weakref.ref(parameter, on_collected)


class _ModuleReference(weakref.ref[nn.Module]):
    """A weak reference from which its callback can still get the module's parameters."""

    __slots__ = ("parameters",)
    parameters: dict[str, _ParameterReference]


@dataclass(slots=True)
class _ModuleNode:
    """One module in the scan's own tree. The node outlives the module."""

    module: weakref.ref[nn.Module]
    parameters: dict[str, _ParameterReference]
    children: dict[str, _ModuleNode] = field(default_factory=dict)


@dataclass
class _ScanResult:
    """What one walk over the modules has found. Parameters and buffers go by their full names."""

    modules: list[nn.Module] = field(default_factory=list)  # emptied after the walk, so that none is kept alive
    parameters: dict[str, _ParameterReference] = field(default_factory=dict)
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]] = field(default_factory=dict)  # each one's module and key
    non_persistent: set[str] = field(default_factory=set)  # the buffers that `state_dict` leaves out
    has_collected_modules: bool = False
    has_plain_tensors: bool = False  # in the place of an `nn.Parameter`


class ModuleScan:
    """The parameters and buffers of one model, as of the last `refresh`. It leaves out the names that it `ignores`."""

    is_exiting = staticmethod(sys.is_finalizing)  # kept here, since by then this file's global names may be gone

    def __init__(self, root: nn.Module, ignores: Callable[[str], bool]) -> None:
        self.root = weakref.ref(root)
        self.specs: list[ParameterSpec] = []  # sorted by name. Tied parameters have one, under their first name
        self.ids: frozenset[int] = frozenset()  # of the parameters that have specs, and are alive
        self.ignored: frozenset[int] = frozenset()  # the ids of parameters that are local on purpose
        self.devices: dict[str, torch.device] = {}  # by the name that the specs have for each
        self.new: set[str] = set()  # made, replaced or resized, and not yet compared between the ranks
        self.replaced = WeakIdKeyDictionary()  # parameters that were exchanged for new ones, with their old names
        self.outdated = True  # a module or a parameter has been collected since the last walk
        self.revision = 0  # grows whenever the results may have changed, so that callers can cache what they derive
        self._ignores = ignores
        self._tree: _ModuleNode | None = _ModuleNode(self.root, {})  # None once the model has been released
        self._result = _ScanResult()
        self._references: list[_ParameterReference] = []  # one for each spec
        self._parameters: list[Tensor | None] | None = []  # their targets, or None if that would keep any alive
        self._modules: list[weakref.ref[nn.Module]] = []
        self._structure = _structure_of([])
        self._layouts = LayoutSnapshot([])
        self.refresh()

    def parameters(self) -> list[Tensor | None]:
        """Return the parameters, one for each spec."""
        cached = self._parameters
        return [reference.get() for reference in self._references] if cached is None else cached

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def buffers(self, with_non_persistent: bool = False) -> dict[str, Tensor]:
        """Return the present buffers by name. Those that `state_dict` leaves out come only on request."""
        result, named = self._result, {}
        for name, (reference, key) in result.buffers.items():
            if (with_non_persistent or name not in result.non_persistent) and (module := reference()) is not None:
                _, buffers, _ = module_dicts(module)
                if key in buffers and buffers[key] is not None:
                    named[name] = buffers[key]
        return named

    @property
    def has_buffers(self) -> bool:
        return bool(self._result.buffers)

    def buffer_locations(self) -> Mapping[str, tuple[weakref.ref[nn.Module], str]]:
        """Return each buffer's module, and its key there."""
        return self._result.buffers

    def buffer_modules(self) -> list[nn.Module | None]:
        """Return each buffer's module. While the caller holds this list, no buffer is garbage-collected."""
        return [reference() for reference, _ in self._result.buffers.values()]

    def is_non_persistent(self, buffer: str) -> bool:
        return buffer in self._result.non_persistent

    def mark_compared(self) -> None:
        """Record that the values of the `new` parameters are now equal on all ranks."""
        self.new.clear()

    def release(self) -> None:
        """Drop all references to the model's contents. From now on, every parameter reads as None."""
        self._tree, self._result, self._references, self._modules = None, _ScanResult(), [], []
        self._parameters, self.ids, self.outdated = [None] * len(self.specs), frozenset(), False
        self.revision += 1

    def refresh(self, thoroughly: bool = False) -> bool:
        """Walk the modules again if the cheap test shows a change, or if asked to. Say whether the results are new."""
        if self._tree is None or not (thoroughly or self._has_changed()):
            return False
        self.outdated = False
        result = _ScanResult()
        tree = self._walk(self._tree.module(), self._tree, "", result, ())
        if result.has_plain_tensors and self._modules and in_functional_call():
            return False  # the model's own parameters will be back when that call returns
        self._update_parameters(result)
        self._tree, self._result = tree, result
        self._modules, self._structure = list(map(weakref.ref, result.modules)), _structure_of(result.modules)
        result.modules = []
        self.revision += 1
        return True

    def _has_changed(self) -> bool:
        modules = [reference() for reference in self._modules]
        parameters = self.parameters()
        # `outdated` is read only now that these lists keep everything alive. If it is false, no module is None.
        if self.outdated or _structure_of(modules) != self._structure:  # type: ignore[arg-type]
            return True
        if len(self.ids) < len(parameters):
            parameters = [parameter for parameter in parameters if parameter is not None]
        return not self._layouts.matches(parameters)  # type: ignore[arg-type]

    def _walk(
        self,
        module: nn.Module | None,
        old_node: _ModuleNode | None,
        prefix: str,
        result: _ScanResult,
        ancestors: tuple[int, ...],
    ) -> _ModuleNode:
        """Add a module and all below it to `result`, and return its new node. `module` is None if it was collected."""
        old_children = old_node.children if old_node else {}
        if module is None:
            assert old_node is not None
            result.has_collected_modules = True
            node = _ModuleNode(old_node.module, old_node.parameters)
            children = {key: child.module() for key, child in old_children.items()}
        else:
            node = self._read_module(module, old_node, prefix, result)
            ancestors = (*ancestors, id(module))  # a module may hold its own parent
            _, _, table = module_dicts(module)
            children = {key: child for key, child in table.items() if child is not None and id(child) not in ancestors}
        result.parameters.update((prefix + key, reference) for key, reference in node.parameters.items())
        for key, child in children.items():
            node.children[key] = self._walk(child, old_children.get(key), f"{prefix}{key}.", result, ancestors)
        return node

    def _read_module(
        self, module: nn.Module, old_node: _ModuleNode | None, prefix: str, result: _ScanResult
    ) -> _ModuleNode:
        """Add a module and its own buffers to `result`, and return a node that has its own parameters."""
        parameters, buffers, _ = module_dicts(module)
        references = {}
        for key, tensor in parameters.items():
            if tensor is None:
                continue
            result.has_plain_tensors |= not isinstance(tensor, nn.Parameter)
            if isinstance(tensor, nn.Parameter) or tensor.is_leaf:
                references[key] = _ParameterReference(tensor)
            elif old_node is not None and key in old_node.parameters:
                # A computed tensor stands in for the parameter just now, as the fast weights of meta-learning do.
                references[key] = old_node.parameters[key]
        module_reference = _ModuleReference(module, self._on_module_collected)
        module_reference.parameters = references
        result.modules.append(module)
        for key, _ in buffers.items():  # a scripted module's table cannot be iterated over directly
            if not self._ignores(prefix + key):
                result.buffers[prefix + key] = weakref.ref(module), key
        result.non_persistent.update(prefix + key for key in non_persistent_buffer_names(module))
        return _ModuleNode(module_reference, references)

    def _on_module_collected(self, module_reference: _ModuleReference) -> None:
        if self._tree is not None and not self.is_exiting():
            self.outdated, self._parameters = True, None
            for reference in module_reference.parameters.values():
                reference.weaken(self._on_parameter_collected)

    def _on_parameter_collected(self, _: object) -> None:
        self.outdated = self._tree is not None

    def _update_parameters(self, result: _ScanResult) -> None:
        """Make the specs of the parameters that a walk has found, and record which are new or have been replaced."""
        old = {spec.name: (spec, parameter) for spec, parameter in zip(self.specs, self.parameters(), strict=True)}
        found = {name: reference.get() for name, reference in sorted(result.parameters.items())}
        names_by_id: dict[int, list[str]] = {}  # a tied parameter has several
        for name, parameter in found.items():
            if parameter is not None:
                names_by_id.setdefault(id(parameter), []).append(name)

        # Collected parameters keep their specs. Their devices still count too, or the others would be renumbered.
        specs = {name: old[name][0] for name, parameter in found.items() if parameter is None and name in old}
        device_names = {self.devices[spec.place]: spec.place for spec in specs.values()}
        for names in names_by_id.values():
            parameter = found[names[0]]
            if parameter is None or any(map(self._ignores, names)):
                continue
            if (device := parameter.device) not in device_names:
                of_same_type = sum(other.type == device.type for other in device_names)
                device_names[device] = f"{device.type} #{of_same_type + 1}" if of_same_type else device.type
            spec = specs[names[0]] = _spec_of(names, parameter, device_names[device])
            old_spec, old_parameter = old.get(spec.name, (spec, None))
            if old_parameter is not parameter or old_spec.shape != spec.shape:
                self.new.add(spec.name)
            has_left_the_model = old_parameter is not None and id(old_parameter) not in names_by_id
            if has_left_the_model and id(parameter) not in self.ids:
                self.replaced[old_parameter] = spec.name
            if self.replaced:
                self.replaced.pop(parameter, None)  # it may have been put back

        self.specs = [specs[name] for name in sorted(specs)]
        self.devices = {name: device for device, name in device_names.items()}
        self.new &= specs.keys()
        self._references = [result.parameters[spec.name] for spec in self.specs]
        parameters = [found[spec.name] for spec in self.specs]
        self._parameters = None if result.has_collected_modules else parameters
        alive = [parameter for parameter in parameters if parameter is not None]
        self.ids, self._layouts = frozenset(map(id, alive)), LayoutSnapshot(alive)
        self.ignored = frozenset(names_by_id) - self.ids


def _structure_of(modules: list[nn.Module]) -> tuple[list[int], list[str]]:
    """Return a value that changes when a module gains, loses or exchanges a parameter or a child, or gains a buffer."""
    tables = list(itertools.chain.from_iterable(map(module_dicts, modules)))  # three for each module
    contents = itertools.chain.from_iterable(map(_values, filter(None, tables[::3] + tables[2::3])))
    return list(map(id, contents)), list(itertools.chain.from_iterable(map(_keys, filter(None, tables[1::3]))))


def _spec_of(names: list[str], parameter: Tensor, device_name: str) -> ParameterSpec:
    """Describe a parameter for the other ranks. It has several `names` if it is tied."""
    description, lazy = describe_format(parameter), is_lazy(parameter)
    grad_dtype = (None if lazy else parameter.grad_dtype) or parameter.dtype
    if grad_dtype != parameter.dtype:
        description += f", with {dtype_name(grad_dtype)} gradients"
    if names[1:]:
        description += f", tied to {', '.join(names[1:])}"
    dim_order = None
    if is_plain_dense(parameter) and not parameter.is_contiguous():
        dim_order = tuple(sorted(range(parameter.dim()), key=parameter.stride().__getitem__, reverse=True))
    shape = None if lazy else tuple(parameter.shape)
    return ParameterSpec(
        names[0], shape, dtype_name(grad_dtype), grad_dtype.itemsize, description, device_name, dim_order
    )
