"""The files through which the ranks report: one for each process, with a JSON object on each line.

Nothing goes over the script's own process group, so the checker cannot cause a hang, and what a
rank wrote survives its crash. Each entry has a `kind` and the writer's `rank`:

- collective: `group`, `members`, `call`, `line`; written before the call
- forward, backward: digests of the `inputs` and `outputs`, or of the `loss`; `line`
- step: `optimizer`, `number`, `line`, `rates`, `world`, `joins`, and `parameters`, each a `Reading`
- finding: what one rank can tell alone, as a `symptom`
- wrapped, joined, at (`line`), parked, left (the process group), ended (`failed`), error (`text`)
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypedDict

Entry = dict[str, Any]
Line = tuple[str, int]
SETTINGS = "INSTEP_CHECK"  # the variable that holds them, as JSON


class Settings(TypedDict):
    folder: str
    steps: int
    ranks: int
    on_cpu: bool
    supervisor: int


class Summary(TypedDict):
    """Stands for a tensor: the digest shows any difference, and the sketch about how large it is."""

    digest: int
    sketch: list[float]


class Symptom(TypedDict):
    cause: str  # a key of `findings.CAUSES`, or "reported" if another finding covers it
    line: Line
    parameters: list[str]
    detail: str


class Reading(TypedDict):
    """One parameter at one step."""

    name: str
    peers: list[int]  # the ranks on which it should be equal; none for all
    weight: Summary
    gradient: Summary | None
    suspect: Symptom | None  # what is to blame, should the gradients differ
    unsynced: bool  # neither DDP nor the script can have averaged it


class Writer:
    def __init__(self, folder: str) -> None:
        self._descriptor = os.open(f"{folder}/{os.getpid()}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, entry: Entry) -> None:
        os.write(self._descriptor, json.dumps(entry).encode() + b"\n")


class Reader:
    def __init__(self, folder: str) -> None:
        self.ranks: dict[int, list[Entry]] = {}
        self._folder = Path(folder)
        self._offsets: dict[Path, int] = {}

    def catch_up(self) -> bool:
        """Take in the whole lines that are new, and say whether there were any."""
        before = sum(self._offsets.values())
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                for text in file:
                    if text.endswith(b"\n"):
                        self._offsets[path] += len(text)
                        entry = json.loads(text)
                        self.ranks.setdefault(entry["rank"], []).append(entry)
        return sum(self._offsets.values()) > before
