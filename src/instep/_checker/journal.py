"""The journals through which the ranks report: a file for each process, with one pickled dict after another.

Nothing goes over the script's own process group, so the checker cannot cause a hang, and what a
rank wrote survives its crash. Each entry has a `kind` and the writer's `rank`. The kinds are:

- collective: `group`, `members`, `call`, `line`, the script's `stack`, whether it `evaluates`, and the
  `numbers` that it carries, if they are few; written before the call
- forward: digests of the `inputs` and `outputs`, `excerpts` of the inputs, `line`
- backward: digests of the `loss` and of the `random` state, the loss's `value`, `line`, `stack`, and where the RNG
  was `seeded_at`
- step: `optimizer`, `number`, `line`, `rates`, `world`, `joins`, the `reductions` so far, the last `loss`, a `gather`
  that lost gradients, the local gradients' `norm`, the `parameters` as snapshots, the names `left_out`, `buffers`
- finding: what one rank can tell alone, as a `symptom`
- forecast: a `symptom` that a sampler's second epoch will show, unless the script sets the epoch first
- withdrawal: the `symptom` of a forecast, once the epoch was set or the second epoch was seen
- pass, when one over a loader ends: `line`, `trained`, `length`, `is_early`, and the `reductions` so far if they must
  be the same on all ranks
- uneven cut, when a shortened loop might have evened out the ranks itself: the `steps_to_end` of the whole pass
- schedule: `line`, `metric`, and whether it runs `under_lightning`
- decision: the `values` that are `asked_at` a line, by which the script `stops_at` that line or another
- order: the `members` of a new wrapper's group, and the `places` where its parameters were made
- shard: what a loop's loader gives in its first pass, and the numbers that the script `held` as that began
- drawn, for each batch of that pass: `loop`, `rows`, `fields`
- file: its `path`, its `use`, whether it `exists`, `line`
- devices: by each GPU that the script has asked for, the `lines`; and which GPUs are `visible`
- load: `what`, `digest`, `line`
- wrapped, joined, at (`line`), parked (at the check's last step), left (the process group), ended (`failed`), and
  error (`text`)

An entry also has the `branches` taken since the last: each a `Branch`, and the line that came after it.
Beside the journals there are notices. Each is an empty file, which any process can post.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

Entry = dict[str, Any]
Journals = Mapping[int, Sequence[Entry]]
Line = tuple[str, int]
SETTINGS = "INSTEP_CHECK"  # the environment variable that holds the `ProbeSettings`, as JSON
LAUNCHED = "INSTEP_CHECK_LAUNCHED"  # this is set if the command has started the ranks
# How the `call` of DDP's own collectives begins.
REDUCTION, BUFFERS = "the reduction of", "the broadcast of the buffers of"
# The notices.
ON_CPU = "on the CPU"
STARTS_RANKS = "starts its own ranks"
OWN_MISTAKE = "failed by its own code"
READS_LOCAL_RANK = "reads the local rank"
FEWEST_STEPS_TO_SHORTEN = 10  # a shorter check has no room for two epochs


class ProbeSettings(TypedDict):
    """What the command tells the probe."""

    folder: str
    start: str  # the folder in which the command was given
    steps: int
    ranks: int
    cpu: bool  # even if there are enough GPUs
    hosts: int  # on which the ranks are told that they are
    is_sandboxed: bool
    shortens: bool  # whether long passes over a loader are ended early
    cuts_evenly: bool  # whether they end at the same batch on all ranks, even if their lengths differ
    supervisor: int  # the command's process id


class TensorSummary(NamedTuple):
    """Stands in for a tensor. The digest shows any difference, and the sketch is a small random projection."""

    digest: int
    sketch: bytes  # of float32. It is linear in the tensor, so sketches add up as their tensors do


class InputExcerpt(NamedTuple):
    """Some values of the first samples in a model's input."""

    shape: tuple[int, ...]
    digest: int
    rows: list[list[float]]


class LoaderShard(NamedTuple):
    """The samples that a loader gives this rank in one pass. For a stream, only the first three fields are set."""

    line: Line
    loader: Line
    workers: int
    dataset: int | None = None  # a digest of the dataset, beneath any `Subset`
    holds_samples: bool = False  # so that equal digests mean equal samples
    indices: Any = ()  # an array of the samples' indices in that dataset, in their order
    offered: Any = ()  # those that the loader had to choose from
    sampler: Line | None = None  # a DistributedSampler over all of those
    choices: Sequence[tuple[str, Line, int]] = ()  # each split and sampler, with its line and its digest or seed


class Branch(NamedTuple):
    """An `if`, `for` or `while` of the script's."""

    line: Line
    kind: str  # "loop"; for an `if`: "stop" if it can leave a loop, "skip" if it has another jump, and otherwise "if"
    governs: range  # the lines of its file that may run or not, by the way that it goes


class Symptom(NamedTuple):
    """A possible finding or note: its cause, and where it shows."""

    cause: str  # a key of `causes.CAUSES` or `causes.NOTES`, or "reported" if something else covers it
    line: Line
    parameters: tuple[str, ...] = ()
    detail: str = ""


class ClipCall(NamedTuple):
    """A call that clips gradients, and whether it changed any value."""

    line: Line
    has_cut: bool


class GradientSegment(NamedTuple):
    """A gradient from one known change to the next. A clipping, an unscaling or the step ends a segment."""

    expected: bytes  # its sketch at the end, had nothing but this rank's backward passes written it
    found: TensorSummary
    clip: ClipCall | None  # that ended it


class LossInfo(NamedTuple):
    """What one backward pass shows of its loss, chiefly the weight of each mean over samples in it."""

    weights: tuple[float, ...] = ()
    is_divided_by_world_size: bool = False  # or by a constant that equals it
    counts: tuple[float, ...] = ()  # of the tokens or samples in each mean
    line: Line | None = None  # of the call of backward


class LocalGradient(NamedTuple):
    """What this rank's own backward passes put into a gradient."""

    segments: list[GradientSegment]
    losses: list[LossInfo]  # one for each backward pass
    norm: float  # of what the last pass gave
    clamped_at: Line | None  # by a hook on the parameter


class ParameterSnapshot(NamedTuple):
    """One parameter on one rank, at one optimizer step."""

    name: str
    owner: str  # its wrapper's title, if it has one
    peers: tuple[int, ...]  # the ranks on which it should be equal; empty for all ranks
    weight: TensorSummary
    gradient: TensorSummary | None
    suspect: Symptom | None  # what is to blame, should the gradients differ
    unsynced: bool  # neither DDP nor the script can have averaged it
    local: LocalGradient | None
    reduced_at: Line | None  # the script's own collective, or its communication hook
    has_hook: bool
    is_frozen: bool
    weight_before: int | None  # its digest, if a collective of the script's may have carried it
    generation: int = 0  # without a wrapper: how many other tensors have had its place in the optimizer
    bare_shape: tuple[int, ...] | None = None  # if it is in no module


def file_and_line(line: Line) -> str:
    return f"{os.path.basename(line[0])}:{line[1]}"


def of_kind(journals: Journals, kind: str) -> Iterator[tuple[int, Entry]]:
    """Yield the rank and the entry, for all entries of one kind."""
    return ((rank, entry) for rank in sorted(journals) for entry in journals[rank] if entry["kind"] == kind)


def before(entries: Sequence[Entry], last: Entry | None) -> list[Entry]:
    """Return the entries that come before `last`, or all if that is not among them."""
    return list(itertools.takewhile(lambda entry: entry is not last, entries))


def post(folder: str, notice: str) -> None:
    Path(folder, notice).touch()


class JournalWriter:
    """Appends entries to this process's journal."""

    def __init__(self, folder: str) -> None:
        self._descriptor = os.open(f"{folder}/{os.getpid()}.journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, entry: Entry) -> None:
        packed = {"parameters": pickle.dumps(entry["parameters"])} if "parameters" in entry else {}
        os.write(self._descriptor, pickle.dumps(entry | packed))


class JournalReader:
    """Reads all ranks' journals while they grow."""

    def __init__(self, folder: str) -> None:
        self.ranks: dict[int, list[Entry]] = {}
        self._folder = Path(folder)
        self._offsets: dict[Path, int] = {}

    def has(self, notice: str) -> bool:
        return (self._folder / notice).exists()

    def finish(self) -> None:
        """Read the rest, and unpickle the snapshots. Doing so earlier would take the processor from the ranks."""
        self.catch_up()
        for _, entry in of_kind(self.ranks, "step"):
            entry["parameters"] = pickle.loads(entry["parameters"])

    def catch_up(self) -> bool:
        """Read the complete entries that are new, and say whether there were any."""
        earlier = sum(self._offsets.values())
        for path in self._folder.glob("*.journal"):
            with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
                file.seek(self._offsets.setdefault(path, 0))
                while True:
                    entry = pickle.load(file)
                    self._offsets[path] = file.tell()
                    self.ranks.setdefault(entry["rank"], []).append(entry)
        return sum(self._offsets.values()) > earlier
