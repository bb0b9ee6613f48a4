"""The part of the checker that runs inside the script. It reads, and changes no result."""

from __future__ import annotations

from instep._check.probe import changes, collectives, inputs, on_cpu, passes, steps, wrappers
from instep._check.probe.recorder import recorder


def install() -> None:
    for part in (recorder, collectives, wrappers, changes, passes, steps, inputs):
        part.install()
    if recorder.settings["on_cpu"]:
        on_cpu.install(recorder.settings["ranks"])
