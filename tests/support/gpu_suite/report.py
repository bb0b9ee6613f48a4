"""Turns the workers' records into a report and an exit status."""

import collections
import json

from support.gpu_suite import order
from support.gpu_suite.plugin import record_path

ALL_PASSED, FAILED, NO_GPU, INCOMPLETE = 0, 1, 2, 3
_DID_NOT_RUN = ("skipped", "cut off", "not started")
_LINES_OF_A_FAILURE = 25


def read_records(folder):
    """Return the record of each test that the workers have listed."""
    tests = json.loads(listed.read_text()) if (listed := folder / "tests.json").exists() else []
    return {test: _read(record_path(folder, test)) for test in tests}


def _read(path):
    """Read a record. A worker makes its file when it takes the test, and fills it when the test has ended."""
    if not path.exists():
        return {"outcome": "not started"}
    return json.loads(text) if (text := path.read_text()) else {"outcome": "cut off"}


def forget_all_but_passes(folder):
    """Prepare the folder of an earlier run for one that runs only what has not passed."""
    for path in list(folder.glob("tests/[!.]*")):
        if _read(path)["outcome"] != "passed":
            path.unlink()


class Report:
    """The results of one run.

    `crashed` has the logs of workers that have crashed. `gaps` names things other than tests that did not run, and
    `expected` the features that must have a test.
    """

    def __init__(self, folder, started_at, crashed=(), gaps=(), expected=()):
        self._records, self._started_at, self._crashed = read_records(folder), started_at, crashed
        self._features = order.tests_of_features(list(self._records))
        self._gaps = [*gaps, *(f"no test of {name}" for name in expected if not self._features.get(name))]
        self._gaps += [] if self._records else ["no test at all"]

    def _tests(self, *outcomes):
        return [test for test, record in self._records.items() if record["outcome"] in outcomes]

    @property
    def status(self):
        if self._tests("failed") or self._crashed:
            return FAILED
        return INCOMPLETE if self._tests(*_DID_NOT_RUN) or self._gaps else ALL_PASSED

    def text(self, rows):
        """Return the report, with these rows first in its table. The table comes last, since logs lose their start."""
        lines = []
        for test in self._tests(*_DID_NOT_RUN):
            record = self._records[test]
            lines.append(f"{record['outcome']}: {test}" + (f" ({record['detail']})" if "detail" in record else ""))
        failures = {f"failed: {test}": self._records[test]["detail"] for test in self._tests("failed")}
        failures |= {f"crashed: the worker of {log}": log.read_text(errors="replace") for log in self._crashed}
        for title, detail in failures.items():
            lines += ["", title, *(f"    {line}" for line in detail.splitlines()[-_LINES_OF_A_FAILURE:])]
        table = (f"| {key} | {value} |" for key, value in (rows | self._rows()).items() if value)
        return "\n".join([*lines, "", "| instep's GPU suite | |", "| --- | --- |", *table, ""])

    def _rows(self):
        rows = {name: self._outcome_of(test) for name, test in self._features.items() if test}
        by_folder = collections.defaultdict(collections.Counter)
        for test, record in self._records.items():
            rows |= record.get("rows", {})
            by_folder[test.partition("::")[0].rpartition("/")[0]][record["outcome"]] += 1
        for name, counts in sorted(by_folder.items()):
            rows[name] = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        missing = [f"{len(tests)} {outcome}" for outcome in _DID_NOT_RUN if (tests := self._tests(outcome))]
        verdicts = {ALL_PASSED: "all tests passed", FAILED: "something failed", INCOMPLETE: "not everything ran"}
        return rows | {
            "Failed": ", ".join(test.rpartition("::test_")[2] for test in self._tests("failed")),
            "Did not run": ", ".join([*missing, *self._gaps]),
            "Status": f"{self.status}: {verdicts[self.status]}",
        }

    def _outcome_of(self, test):
        record = self._records[test]
        if (seconds := record.get("ended_at", float("inf")) - self._started_at) < 0:
            return "passed in an earlier run"
        return f"{record['outcome']} at {seconds:.0f} s" if "ended_at" in record else record["outcome"]
