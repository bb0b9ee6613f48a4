"""The error messages for ranks that disagree. Everything here is a pure function of their reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from instep._protocol.decide import Mismatch
from instep._protocol.sync_points import SyncReason
from instep._utils.errors import (
    ErrorDescription,
    InstepError,
    MismatchError,
    PeerError,
    format_list,
    format_ranks,
    pluralise,
    rank_table,
)

# Shape (None while lazy), then the words that must match.
Facts = Sequence[Any]


class RankReport(TypedDict):
    """What a rank is doing, sent only when the headers show trouble."""

    reason: int
    doing: str
    line: str
    failure: str
    original: ErrorDescription | None  # of the exception behind the failure
    idle: bool
    batch: str


_CAUSES_AND_FIXES = {
    Mismatch.EARLY_CLIP: (
        "some ranks clipped or unscaled gradients that another rank had changed, and not yet shared.",
        "Edit gradients on every rank or after clipping, and enter instep.no_sync() on every rank.",
    ),
    Mismatch.LOCAL_NORM: (
        "the ranks would clip by different norms, taken before their gradients were averaged.",
        "Use clip_grad_norm_, or pass on what torch.nn.utils.get_total_norm returned for the .grad tensors.",
    ),
    Mismatch.SCALES: (
        "gradients must be averaged that are unscaled on some ranks, and still scaled on others.",
        "Call scaler.unscale_(optimizer) on every rank, or on none.",
    ),
    Mismatch.SHARDS: (
        "the ranks differ in a sharded optimizer: in its parameters, its settings, or the state that it was given.",
        "Build and shard it alike on every rank, and step its scheduler on all, on averaged values. Load its state\n"
        "on every rank, or on rank 0 and then call instep.sync(model, optimizer, scheduler) on all.",
    ),
    Mismatch.IDLE_OWNER: (
        "a sharded optimizer needs every rank at every step, and some have run out of inputs under join.",
        "Use instep.Batches in place of join, or let those ranks go on with instep.skip() and optimizer.step().",
    ),
}


def error_for(mismatch: Mismatch, reports: Mapping[int, RankReport], steps: int) -> InstepError:
    if mismatch == Mismatch.FAILURE:
        failed = {rank: [report["failure"], report["line"]] for rank, report in reports.items() if report["failure"]}
        doing = reports[min(failed)]["doing"]
        outcome = "no gradient was averaged" if doing == "backward" else "no weight was changed"
        return PeerError(
            f"{doing} failed on {format_ranks(failed)}, so {outcome}.\n{rank_table(failed)}\n"
            "To go on, catch the error on every rank, call zero_grad() and leave out this step.",
            ranks=failed,
            recoverable=True,
            original=reports[min(failed)]["original"],
        )
    if mismatch == Mismatch.BATCHES:
        table = rank_table({rank: [report["batch"] or "no batch", report["line"]] for rank, report in reports.items()})
        return MismatchError(
            f"the ranks are in different batches, so samples would be lost.\n{table}\n"
            "Give instep.Batches the same arguments on every rank. Run a batch's parts, set the epoch\n"
            "or load a state on all ranks or on none. If only the digests differ, each rank has its own order or\n"
            "noise: give every shuffle a seed, or let it draw from the global RNGs, which instep seeds.\n"
            "If the seeds differ, some ranks alone have made a Batches before this one: pass seed= to that one.\n"
            "With bitwise=True, the ranks must also have the same hardware, threads and torch."
        )
    after = pluralise(steps, "optimizer step")
    table = rank_table({rank: [f"{report['doing']} after {after}", report["line"]] for rank, report in reports.items()})
    cause, fix = _CAUSES_AND_FIXES.get(mismatch) or ("the ranks are at different points of training.", _advice(reports))
    return MismatchError(f"{cause}\n{table}\n{fix}")


def _advice(reports: Mapping[int, RankReport]) -> str:
    active = {rank: report for rank, report in reports.items() if not report["idle"]}
    reasons = {report["reason"] for report in active.values()}
    if SyncReason.FSDP in reasons:
        return (
            "FSDP2 cannot take another path on each rank. Let every part run the same modules in the same order, give\n"
            "the same parameters a gradient, and return a loss. Or use instep.replicate in place of fully_shard."
        )
    if SyncReason.END_OF_PARTS in reasons or SyncReason.BATCH in reasons:
        return (
            "Every rank must go through each batch, also to evaluate, and make the same collective calls in its part.\n"
            "Put no loop over the batches under a test of the rank."
        )
    if SyncReason.COLLECTIVE in reasons:
        return (
            "SyncBatchNorm, gather, global_sum and global_mean need every rank, in the same order. A rank that\n"
            "has no data must run them too, on an empty batch."
        )
    if SyncReason.JOB in reasons:
        return (
            "Call instep.save, load and stats, and the job's barrier, any and stop_requested, on every rank, at the\n"
            "same point and with the same names. Put none of them under a test of the rank."
        )
    if (
        reasons & {SyncReason.REPLICATE, SyncReason.SYNC, SyncReason.VERIFY}
        and len({r["doing"] for r in active.values()}) > 1
    ):
        return "Call instep.replicate, sync and verify on every rank, at the same point and on the same model."
    if SyncReason.BACKWARD not in reasons:
        return "Step as often on every rank, with a closure on all or none. Inside a step, edit gradients on all."
    ahead = [rank for rank, report in active.items() if report["reason"] in (SyncReason.STEP, SyncReason.IN_STEP)]
    who = format_ranks(ahead).capitalize() if ahead else "A rank"
    return (
        f"{who} stepped without a backward pass, or after fewer than the others. To leave out a batch\n"
        "on one rank, call instep.skip() there in place of loss.backward(). Put a backward pass that\n"
        "only some ranks make inside instep.no_sync()."
    )


def _in_words(facts: Facts | None) -> str:
    if facts is None:
        return "does not have it"
    shape, *words = facts
    return ", ".join(["lazy" if shape is None else str(shape), *filter(None, words)])


def differing(descriptions: Sequence[Mapping[str, Facts]]) -> list[str]:
    """Return the names on which the descriptions differ. A lazy tensor fits any shape."""
    distinct = list({id(description): description for description in descriptions}.values())
    names = []
    for name in sorted(set().union(*distinct)):
        facts = [description.get(name) for description in distinct]
        shapes = {tuple(fact[0]) for fact in facts if fact is not None and fact[0] is not None}
        if len(shapes) > 1 or len({fact and tuple(fact[1:]) for fact in facts}) > 1:
            names.append(name)
    return names


def different_models(
    title: str, noun: str, descriptions: Mapping[int, Mapping[str, Facts]], lines: Mapping[int, str]
) -> MismatchError:
    names = differing(list(descriptions.values()))
    # A weight tells more than its bias, which sorts before it.
    shown = sorted(names, key=lambda name: name.endswith("bias"))[:2]
    tables = "\n".join(
        rank_table({rank: [name, _in_words(facts.get(name)), lines[rank]] for rank, facts in descriptions.items()})
        for name in shown
    )
    return MismatchError(
        f"the ranks' copies of {title} differ in {pluralise(len(names), noun)}: {format_list(names)}.\n{tables}\n"
        "Build and change the model in the same way on every rank, with one seed for any random choice.\n"
        f"If a {noun} is meant to be local, name it in instep.replicate(..., ignore=[...])."
    )


def different_options(title: str, options: Mapping[int, Mapping[str, Any]], lines: Mapping[int, str]) -> MismatchError:
    first = next(iter(options.values()))
    keys = [key for key in first if any(other[key] != first[key] for other in options.values())]
    rows = {rank: [", ".join(f"{k}={own[k]!r}" for k in keys), lines[rank]] for rank, own in options.items()}
    return MismatchError(
        f"the ranks replicate {title} with different settings.\n{rank_table(rows)}\nPass the same ones on every rank."
    )


def dropped(title: str, missing: Mapping[int, Sequence[str]], lines: Mapping[int, str]) -> MismatchError:
    rows = {
        rank: [f"has released or dropped {format_list(names)}" if names else "trains it", lines[rank]]
        for rank, names in missing.items()
    }
    return MismatchError(
        f"some ranks train {title}, and others no longer have it.\n{rank_table(rows)}\n"
        "Keep a model on every rank until all are done with it, then call instep.release on all."
    )


def cannot_combine(title: str, name: str, rule: str, facts: Mapping[int, Facts | None]) -> MismatchError:
    table = rank_table({rank: [_in_words(own)] for rank, own in facts.items()})
    return MismatchError(
        f"the {rule} of the buffer {name} of {title} cannot be taken.\n{table}\n"
        "Give it memory of its own, dense and with one shape and dtype on every rank, before the first backward pass."
    )


def cannot_replicate(title: str, reasons: Mapping[str, str]) -> InstepError:
    name, reason = next(iter(reasons.items()))
    more = f" (as are {len(reasons) - 1} more)" if len(reasons) > 1 else ""
    fix = (
        "A DTensor has its own rules for its gradient: name it in ignore=[...]."
        if "DTensor" in reason
        else "Give it values first, with to_empty() or load_state_dict(assign=True), or name it in ignore=[...]."
    )
    return InstepError(f"{name} of {title} is {reason}{more}, so it cannot be replicated.\n{fix}")
