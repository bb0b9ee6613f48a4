"""Recognises torch's own layers whose forward pass changes their buffers."""

from __future__ import annotations

import enum
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.swa_utils import update_bn

from instep._utils.user_code import frames_outward

InstanceNormBase = _InstanceNorm
NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_UPDATE_BN = getattr(update_bn, "__wrapped__", update_bn).__code__
_QUANTIZATION_PACKAGES = ("torch.ao.quantization", "torchao.quantization.pt2e")  # torchao has copies of the classes


class LayerKind(enum.Enum):
    """How a layer's forward pass updates its buffers."""

    NORM = enum.auto()  # the running statistics of BatchNorm or InstanceNorm
    MIN_MAX = enum.auto()  # an observer of the least and greatest value
    MOVING_MIN_MAX = enum.auto()  # an observer of their moving averages
    HISTOGRAM = enum.auto()  # an observer of their histogram
    OTHER = enum.auto()


def updated_buffers(module: nn.Module) -> tuple[LayerKind, list[str]]:
    """Return the module's kind, and the keys of the buffers that it updates. A user's own layer has no such keys."""
    if isinstance(module, _NormBase) or _is_scripted_norm(module):
        return LayerKind.NORM, list(NORM_BUFFERS)
    for package in filter(None, map(sys.modules.get, _QUANTIZATION_PACKAGES)):
        # A class that this version of the package lacks becomes (), of which nothing is an instance.
        histogram, min_max, per_channel, fake_quantize = (
            getattr(package, name, ())
            for name in ("HistogramObserver", "MinMaxObserver", "PerChannelMinMaxObserver", "FakeQuantize")
        )
        if isinstance(module, histogram):
            return LayerKind.HISTOGRAM, ["min_val", "max_val", "histogram"]
        if isinstance(module, (min_max, per_channel)):
            is_moving = hasattr(module, "averaging_constant")
            return LayerKind.MOVING_MIN_MAX if is_moving else LayerKind.MIN_MAX, ["min_val", "max_val"]
        if isinstance(module, fake_quantize):
            return LayerKind.OTHER, ["scale", "zero_point"]
    return LayerKind.OTHER, _spectral_norm_vectors(module)


def _is_scripted_norm(module: nn.Module) -> bool:
    """Say whether TorchScript made this module from a norm layer. It keeps only the import path of that class."""
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    # Such as __torch__.torch.nn.modules.batchnorm.___torch_mangle_3.BatchNorm1d, where `__main__` is left out.
    *path, name = (word for word in module._c._type().qualified_name().split(".")[1:] if "___torch_mangle_" not in word)
    original = getattr(sys.modules.get(".".join(path) or "__main__"), name, None)
    return isinstance(original, type) and issubclass(original, _NormBase)


def _spectral_norm_vectors(module: nn.Module) -> list[str]:
    """Return the keys of the power iteration's vectors, for torch's parametrization and for its older hook."""
    if isinstance(module, _SpectralNorm):
        return ["_u", "_v"]
    hooks = getattr(module, "_forward_pre_hooks", {}).values()
    return [f"{hook.name}_{vector}" for hook in hooks if isinstance(hook, SpectralNorm) for vector in "uv"]


def is_synced(norm: nn.Module) -> bool:
    """Say whether a norm layer takes its statistics over a process group, as torch's, instep's and Apex's can."""
    return hasattr(norm, "process_group")


def has_cached_parametrizations() -> bool:
    """Say whether an open `parametrize.cached()` holds any result."""
    return bool(parametrize._cache)


def layers_under_update_bn() -> list[Any]:
    """Return the norm layers of the model that `update_bn` is updating, if that function is on the stack."""
    for frame in frames_outward(sys._getframe()):
        if frame.f_code is _UPDATE_BN:
            return [layer for layer in frame.f_locals["model"].modules() if isinstance(layer, _NormBase)]
    return []
