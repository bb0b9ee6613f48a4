"""The pytest plugin of a worker. All workers go through one list of tests, and each test is run by the first to come.

The folder in GPU_SUITE_FOLDER gets that list, a file for each test that has been taken, and the workers' logs.
"""

import hashlib
import json
import os
import time
from pathlib import Path

import pytest

from support.gpu_suite import order


def record_path(folder, test):
    return folder / "tests" / hashlib.sha256(test.encode()).hexdigest()[:16]


def _write(path, value):
    """Write a file in one step, since this process may be killed at any time."""
    partial = path.with_name(f".partial-{os.getpid()}")
    partial.write_text(json.dumps(value))
    partial.rename(path)


def _take(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Worker:
    def __init__(self, folder):
        self._folder, self._reports, self._uncollected = folder, [], {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected[report.nodeid] = _record([report])

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items if _is_wanted(item)}
        tests = order.ordered(list(items))
        for file, record in self._uncollected.items():
            _write(record_path(self._folder, file), record)
        _write(self._folder / "tests.json", [*tests, *self._uncollected])
        for test in tests:
            if _take(path := record_path(self._folder, test)):
                self._reports = []
                items[test].ihook.pytest_runtest_protocol(item=items[test], nextitem=None)
                _write(path, _record(self._reports))
        return True


def _is_wanted(item):
    return item.path.parent.name == "gpu" or not item.get_closest_marker("slow")


def _record(reports):
    """Sum up the reports of a test's set-up, call and teardown. Its `record_property` adds a row to the table."""
    worst = min(reports, key=lambda report: (not report.failed, not report.skipped))
    detail = worst.longreprtext
    if worst.skipped and isinstance(worst.longrepr, tuple):
        detail = worst.longrepr[2].removeprefix("Skipped: ")
    rows = dict(getattr(reports[-1], "user_properties", ()))
    return {"outcome": worst.outcome, "detail": detail, "rows": rows, "ended_at": time.time()}


def pytest_configure(config):
    if folder := os.environ.pop("GPU_SUITE_FOLDER", None):
        config.pluginmanager.register(Worker(Path(folder)))
