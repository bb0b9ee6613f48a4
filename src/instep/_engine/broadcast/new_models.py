"""Checks that a new or changed model has the same structure on all ranks, and broadcasts its parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from instep._engine.buffers import buffer_sync
from instep._engine.managed_model import ManagedModel
from instep._engine.model.replica import Replica
from instep._protocol import explain, plan
from instep._protocol.agreed import AgreedModel
from instep._protocol.masks import NOTHING, ModelMask
from instep._tensors import checksum
from instep._tensors.kinds import is_lazy
from instep._torch.tensors import dense_components
from instep._transport.connect import Transport
from instep._transport.control import ControlPlane
from instep._utils.errors import MismatchError, format_list
from instep._utils.user_code import user_line


class ModelAgreement(NamedTuple):
    """What the ranks have found by comparing their copies of a model."""

    model: AgreedModel
    usable: list[str]  # parameters that have values on every rank
    new: list[str]  # usable parameters that are new on any rank
    sources: dict[str, int]  # the rank to copy from, for lazy parameters that the usual source has not materialized
    lazy: set[str]  # parameters that some rank has not materialized


def agree(transport: Transport, model: ManagedModel, source: int, with_buffers: bool) -> ModelAgreement:
    """Compare the model's structure and options, and raise on all ranks unless they match. Collective.

    A lazy parameter that another rank has materialized gets its shape here. No value is read or written.
    """
    replica, scan, options = model.replica, model.replica.scan, model.replica.options
    shared = {name: f"shared with {owner}" for name, owner in replica.shared_with.items()}
    reports = transport.control.gather(
        {
            "parameters": {s.name: [s.shape, s.form, f"on {s.place}", shared.get(s.name, "")] for s in scan.specs},
            "buffers": buffer_sync.describe(scan.buffers()) if with_buffers else {},
            "options": options._asdict(),
            "orders": [spec.order for spec in scan.specs],
            "for_reducer": replica.comm_hook_order(),
            "new": sorted(scan.new),
            "absent": replica.absent().select(replica.names),
            "unsupported": replica.unsupported_tensors(),
        }
    )
    _refuse_differences(transport.control, replica.title, reports)
    parameters, specs, sources = replica.named_parameters(), [], {}
    for spec, order in zip(scan.specs, reports[0]["orders"], strict=True):
        shapes = [report["parameters"][spec.name][0] for report in reports]
        materialized_on = [rank for rank, shape in enumerate(shapes) if shape is not None]
        shape = tuple(shapes[materialized_on[0]]) if materialized_on else None
        if materialized_on and source not in materialized_on:
            sources[spec.name] = materialized_on[0]
        if materialized_on and spec.shape is None and spec.name in parameters:
            parameters[spec.name].materialize(shape)  # type: ignore[attr-defined]
        specs.append(spec._replace(shape=shape, order=order and tuple(order)))
    lazy = {name for report in reports for name, (shape, *_) in report["parameters"].items() if shape is None}
    absent = {name for report in reports for name in report["absent"]}
    new = {name for report in reports for name in report["new"]}
    usable = [spec.name for spec in specs if spec.shape is not None and spec.name not in absent]
    # A communication hook has collectives of its own, which run in the background whatever the transport.
    has_hook = bool(options.comm_hook_name) and transport.link is not None
    overlaps = (has_hook or transport.overlaps(scan.devices[spec.place].type) for spec in specs)
    plannable = ModelMask.of(overlaps) if options.overlap else NOTHING
    hook_order = dict.fromkeys(position for report in reports for position in report["for_reducer"])
    in_order = (position for position in hook_order if specs[position].shape is not None)
    for_reducer = plan.cut_for_comm_hook(specs, in_order, options.comm_hook_caps)
    agreed_model = AgreedModel(model.number, tuple(specs), options, replica.owned, plannable, for_reducer)
    return ModelAgreement(agreed_model, usable, [name for name in usable if name in new], sources, lazy)


def _refuse_differences(control: ControlPlane, title: str, reports: list[Any]) -> None:
    def by_rank(key: str) -> dict[int, Any]:
        return {rank: report[key] for rank, report in zip(control.global_ranks, reports, strict=True)}

    for reasons in filter(None, by_rank("unsupported").values()):
        raise explain.cannot_replicate(title, reasons)
    for key, noun in (("parameters", "parameter"), ("buffers", "buffer")):
        if explain.differing(list(by_rank(key).values())):
            raise explain.different_models(title, noun, by_rank(key), control.gather_by_rank(user_line()))
    if any(report["options"] != reports[0]["options"] for report in reports):
        raise explain.different_options(title, by_rank("options"), control.gather_by_rank(user_line()))


def broadcast_parameters(
    transport: Transport, replica: Replica, names: list[str], sources: Mapping[str, int], source: int
) -> None:
    """Broadcast these parameters, each from its rank in `sources`, or else from `source`."""
    parameters = replica.named_parameters()
    for rank in sorted({sources.get(name, source) for name in names}):
        chosen = [parameters[name] for name in names if sources.get(name, source) == rank]
        transport.data.broadcast([tensor for parameter in chosen for tensor in dense_components(parameter)], rank)


def differing_tensors(control: ControlPlane, tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """Return every rank's checksum and shape for each tensor that differs between the ranks. Collective."""
    differing = list(tensors)
    found: dict[str, list[Any]] = {}
    for same_nans in (False, True):  # the second pass treats all NaNs as equal, which is slower
        named = [tensors[name] for name in differing]
        sums = iter(checksum.of_groups(([tensor] for tensor in named if not is_lazy(tensor)), same_nans))
        own = [None if is_lazy(tensor) else [next(sums), tensor.shape] for tensor in named]
        columns = zip(differing, zip(*control.gather(own), strict=True), strict=True)
        found = {name: list(column) for name, column in columns if column.count(column[0]) < len(column)}
        if not (differing := list(found)):
            break
    return found


def sync_new_parameters(
    transport: Transport, model: ManagedModel, agreement: ModelAgreement, source: int, used: Collection[str]
) -> str | None:
    """Make the values of new parameters equal on all ranks. Collective.

    If they differed, raise if any rank has `used` them, and otherwise return the text of a warning.
    """
    replica, parameters = model.replica, model.replica.named_parameters()
    differing = list(differing_tensors(transport.control, {name: parameters[name] for name in agreement.new}))
    broadcast_parameters(transport, replica, differing, agreement.sources, source)
    replica.scan.mark_compared()
    differing = [name for name in differing if name not in agreement.lazy]  # a rank without them has used none
    were_used = differing and any(transport.control.gather(not set(differing).isdisjoint(used)))
    if not (names := differing if were_used else model.not_yet_warned_of(differing)):
        return None
    text = (
        f"new parameters of {replica.title} differed between the ranks: {format_list(names)}, so this gradient "
        f"{'was' if were_used else 'may have been'} taken at differing weights. All now have rank "
        f"{transport.control.global_ranks[source]}'s.\nCall instep.sync(model) on every rank after the change. "
        "For a lazy module, run one forward pass before instep.replicate."
    )
    if were_used:
        raise MismatchError(text)
    return text
