"""Says how far a check has come. The lines are plain, since the script writes to the same terminal."""

from __future__ import annotations

import time

from instep._checker import journal, report
from instep._checker.journal import file_and_line

_AFTER_A_STEP_S, _WITHOUT_A_STEP_S = 2.0, 10.0


class ProgressPrinter:
    """Prints a line when the step has moved on, and now and then when it has not."""

    def __init__(self, reader: journal.JournalReader, steps: int) -> None:
        self._reader, self._steps = reader, steps
        self._has_told_of_cpu, self._step = False, 0
        self._started_at = self._shown_at = time.monotonic()
        report.say(f"starting the script, for at most {steps} optimizer steps.", stderr=True)

    def show(self) -> None:
        if not self._has_told_of_cpu and self._reader.has(journal.ON_CPU):
            self._has_told_of_cpu = True
            report.say("running on the CPU: CUDA devices are mapped to the CPU, and NCCL to Gloo.")
        now, journals = time.monotonic(), self._reader.ranks
        if self._step and now - self._shown_at < _AFTER_A_STEP_S:
            return
        step = max((entry["number"] for _, entry in journal.of_kind(journals, "step")), default=0)
        if step == self._step and now - self._shown_at < _WITHOUT_A_STEP_S:
            return
        text = f"step {step} of {self._steps}" if step else "no step yet"
        text += f", after {now - self._started_at:.0f} s"
        lines = [entry["line"] for entry in journals.get(0, ()) if "line" in entry]
        text += f"; rank 0 is at {file_and_line(lines[-1])}" if step == self._step and lines else ""
        report.say(text + ".", stderr=True)
        self._step, self._shown_at = step, now
