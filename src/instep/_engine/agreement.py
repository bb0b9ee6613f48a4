"""Brings the ranks to one view of a model that is new or has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from instep._base.errors import name_some
from instep._base.source import user_line
from instep._engine import buffers, disputes
from instep._engine.model import Model
from instep._tensors import checksum
from instep._tensors.kinds import is_lazy, unsupported
from instep._torch.tensors import plain_parts
from instep._transport.base import Transport


def unsupported_tensors(model: Model) -> dict[str, str]:
    named = model.named_parameters() | model.tree.buffers(transient=True)
    return {name: reason for name, tensor in named.items() if (reason := unsupported(tensor))}


def _by_name(transport: Transport, values: list[Any]) -> dict[int, Any]:
    return dict(zip(transport.names, values, strict=True))


def lines(transport: Transport) -> dict[int, str]:
    return _by_name(transport, transport.gather(user_line()))


@dataclasses.dataclass
class Agreement:
    voids_plans: bool
    usable: list[str]  # parameters that have values on every rank
    new: list[str]  # those of them that are new on any rank
    sources: dict[str, int]  # for lazy parameters that the usual source has not made yet


def agree(transport: Transport, model: Model, source: int = 0, with_buffers: bool = False) -> Agreement:
    """Raise on all ranks unless their models match. No value is read or written."""
    specs = model.tree.specs
    shared = {name: f"shared with {owner}" for name, owner in model.owners.items()}
    reports = transport.gather(
        {
            "parameters": {s.name: [s.shape, s.form, f"on {s.place}", shared.get(s.name, "")] for s in specs},
            "buffers": buffers.describe(model.tree.buffers()) if with_buffers else {},
            "options": dataclasses.asdict(model.options),
            "orders": [spec.order for spec in specs],
            "new": sorted(model.tree.new),
            "absent": model.names(model.absent),
            "unsupported": unsupported_tensors(model),
            "moved": model.moved,
        }
    )

    def of_all(key: str) -> dict[int, Any]:
        return _by_name(transport, [report[key] for report in reports])

    for reasons in filter(None, of_all("unsupported").values()):
        raise disputes.cannot_replicate(model.title, reasons)
    for key, noun in (("parameters", "parameter"), ("buffers", "buffer")):
        if disputes.differing(list(of_all(key).values())):
            raise disputes.different_models(model.title, noun, of_all(key), lines(transport))
    if any(report["options"] != reports[0]["options"] for report in reports):
        raise disputes.different_options(model.title, of_all("options"), lines(transport))

    absent = set().union(*of_all("absent").values())
    parameters, agreed, sources = model.named_parameters(), [], {}
    for spec, order in zip(specs, reports[0]["orders"], strict=True):
        shapes = [report["parameters"][spec.name][0] for report in reports]
        made = [rank for rank, shape in enumerate(shapes) if shape is not None]
        if made and source not in made:
            sources[spec.name] = made[0]
        if made and spec.shape is None and spec.name in parameters:
            parameters[spec.name].materialize(shapes[made[0]])  # type: ignore[attr-defined]
            spec = dataclasses.replace(spec, shape=parameters[spec.name].shape)
        order = order and tuple(order)
        agreed.append(spec if order == spec.order else dataclasses.replace(spec, order=order))
    voids_plans = model.accept(agreed) or any(of_all("moved").values())
    usable = [spec.name for spec in agreed if spec.shape is not None and spec.name not in absent]
    new = set().union(*of_all("new").values())
    return Agreement(voids_plans, usable, [name for name in usable if name in new], sources)


def copy_parameters(
    transport: Transport, model: Model, names: list[str], sources: Mapping[str, int], source: int
) -> None:
    parameters = model.named_parameters()
    for rank in sorted({sources.get(name, source) for name in names}):
        chosen = [parameters[name] for name in names if sources.get(name, source) == rank]
        transport.broadcast([part for parameter in chosen for part in plain_parts(parameter)], rank)


def compare(transport: Transport, tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """For each tensor that differs between ranks, every rank's checksum."""
    differing = list(tensors)
    found: dict[str, list[Any]] = {}
    for same_nans in (False, True):  # the second look is dearer, and only for what failed the first
        named = [tensors[name] for name in differing]
        sums = iter(checksum.of_each((tensor for tensor in named if not is_lazy(tensor)), same_nans))
        own = [None if is_lazy(tensor) else [next(sums), tensor.shape] for tensor in named]
        columns = zip(differing, zip(*transport.gather(own), strict=True), strict=True)
        found = {name: list(column) for name, column in columns if column.count(column[0]) < len(column)}
        if not (differing := list(found)):
            break
    return found


def adopt_new(transport: Transport, model: Model, agreement: Agreement, source: int) -> str | None:
    """Make the values of new parameters equal, and return a warning if they were not."""
    parameters = model.named_parameters()
    differing = list(compare(transport, {name: parameters[name] for name in agreement.new}))
    copy_parameters(transport, model, differing, agreement.sources, source)
    model.tree.new.clear()
    unheard = [name for name in differing if name not in model.warned_of]
    model.warned_of.update(unheard)
    if not unheard:
        return None
    return (
        f"new parameters of {model.title} differed between the ranks: {name_some(unheard)}. All now have "
        f"rank {transport.names[source]}'s values, but this step's gradient was taken at differing weights. "
        "Call instep.sync(model) after the change to avoid that."
    )


def refuse_absent(transport: Transport, model: Model, mask: int) -> None:
    missing = _by_name(transport, transport.gather(model.names(model.absent & mask)))
    raise disputes.dropped(model.title, missing, lines(transport))
