"""Runs real scripts in real interpreters, with a time limit, and leaves no process behind."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from instep._cli.ranks import reserve_port
from support import platforms

ROOT = Path(__file__).parents[2]
IMPORT_PATH = f"{ROOT}/src:{ROOT}/tests"  # so that the GPU suite needs no install
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
INSTEP = [sys.executable, "-m", "instep"]


def on_loopback():
    return ["--master-addr=127.0.0.1", f"--master-port={reserve_port()}"]


def torchrun(ranks=2):
    return [*TORCHRUN, f"--nproc-per-node={ranks}", *on_loopback()]


def write(folder, source, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


@contextlib.contextmanager
def started(command, cwd=None, stdout=subprocess.PIPE, **variables):
    environment = {**os.environ, "PYTHONPATH": IMPORT_PATH, **variables}
    process = subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=environment, text=True, stdout=stdout, stderr=subprocess.STDOUT
    )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def finish(command, status=0, limit=110, **options):
    """Run a command and return its output. It must end with `status`."""
    with started(command, **options) as process:
        output, _ = process.communicate(timeout=platforms.current.time_for(limit))
    assert process.returncode == status, output
    assert_no_ignored_errors(output)
    return without_name_warnings(output)


def assert_no_ignored_errors(output):
    """Fail on an error in one of instep's finalisers or exit handlers, which Python prints and then ignores."""
    for report in re.findall(r"Exception ignored.*\n(?:.*(?:Traceback|  ).*\n)*", output):
        assert not re.search(r'File ".*/instep/(_\w+/.*|\w+)\.py"', report), output


def without_name_warnings(output):
    """Drop the warning that torch's store prints for each connection, since the tests have no name server."""
    return re.sub(r".*The hostname of the client socket cannot be retrieved.*\n", "", output)


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return line
    raise AssertionError(f"no {text!r} in:\n{''.join(lines)}")


def eventually(condition, limit=30):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listening(process):
    """List the addresses at which TCP ports are open in a process's network namespace."""
    lines = subprocess.check_output(["nsenter", "--net", f"--target={process}", "ss", "-Hltn"], text=True).splitlines()
    return [line.split()[3].rpartition(":")[0].strip("[]").replace("*", "::") for line in lines]
