"""Runs several pytest processes on one list of tests, until they have ended or the time is up."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[2]
_PYTEST = [sys.executable, "-m", "pytest", "-p", "support.gpu_suite.plugin", "-p", "no:cacheprovider"]
_OPTIONS = ["-v", "--tb=short", "--continue-on-collection-errors", "-m", "slow or not slow"]


def run(arguments, folder, count, is_time_up, cwd=TESTS.parent):
    """Run the workers with these arguments for pytest, and return the logs of those that have crashed."""
    (folder / "tests").mkdir(parents=True, exist_ok=True)
    import_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"GPU_SUITE_FOLDER": str(folder), "PYTHONPATH": import_path}
    workers = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for index in range(count):
                command = [*_PYTEST, *_OPTIONS, f"--basetemp={scratch}/{index}", *arguments]
                with open(log := folder / f"worker-{index}.log", "w") as output:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                    workers[log] = subprocess.Popen(
                        command, cwd=cwd, env=environment, start_new_session=True, **streams
                    )
            with contextlib.suppress(KeyboardInterrupt):  # the report is still wanted
                while any(worker.poll() is None for worker in workers.values()) and not is_time_up():
                    time.sleep(0.1)
            return [log for log, worker in workers.items() if worker.poll() not in (None, 0, 1)]
        finally:
            for worker in workers.values():
                _kill(worker)


def _kill(worker):
    """Kill a worker with all that it has started. Torchrun's ranks are not in its process group."""
    if worker.poll() is not None:  # its id may be another process's by now
        return
    os.kill(worker.pid, signal.SIGSTOP)  # so that it starts no more
    descendants = psutil.Process(worker.pid).children(recursive=True)
    os.killpg(worker.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    worker.wait()
