"""Runs the GPU tests within 8 minutes, one test of each feature first, and prints a report.

The exit status is 0 if all tests ran and passed, 1 if any failed, 2 if there is no GPU, and 3 if none failed but some
were skipped, cut off or not started. Other arguments go to pytest, as in `-k fsdp`.
"""

import argparse
import shutil
import signal
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=460, help="when to cut the tests off (default: %(default)s)")
    parser.add_argument("--workers", type=int, help="tests at a time (default: as cores and free memory allow)")
    parser.add_argument("--resume", action="store_true", help="run only the tests that have not passed yet")
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda", help="the simulator is for a rehearsal")
    options, for_pytest = parser.parse_known_args()
    if options.seconds <= 0 or (options.workers is not None and options.workers < 1):
        parser.error("--seconds and --workers must be positive")
    return options, for_pytest


def main():
    started_at, (options, for_pytest) = time.time(), parse_arguments()
    sys.path.insert(0, str(ROOT / "src"))
    # These take seconds, which count. conftest also keeps Gloo and NCCL on loopback.
    import conftest  # noqa: F401

    from support import platforms
    from support.gpu_suite import host, order, report, workers

    platforms.current = platforms.ALL[options.device]()
    try:
        found = host.examine() if options.device == "cuda" else host.Host({"Devices": "the simulator, and no GPU"}, 1)
    except host.NoGpuError as error:
        print(error, file=sys.stderr)
        return report.NO_GPU

    folder, count = ROOT / "build" / f"gpu-suite-{options.device}", options.workers or found.workers
    if options.resume:
        report.forget_all_but_passes(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    print(f"Running {count} at a time, for up to {options.seconds:g} s. The logs are in {folder}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too ends the workers, and gives the report
    arguments = [f"--device={options.device}", *for_pytest]
    crashed = workers.run(arguments, folder, count, lambda: time.time() - started_at >= options.seconds)

    gaps = ["NCCL"] if platforms.current.backend == "gloo" else []
    result = report.Report(folder, started_at, crashed, gaps, expected=() if for_pytest else order.FEATURES)
    rows = {"Selection": " ".join(for_pytest), "Time": f"{time.time() - started_at:.0f} s, {count} at a time"}
    (folder / "report.md").write_text(text := result.text(found.rows | rows))
    print(text)
    return result.status


if __name__ == "__main__":
    sys.exit(main())
