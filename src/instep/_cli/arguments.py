"""Reads the command line, and starts `instep run` or `instep check`."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from instep._utils import VERSION

_CPU_HELP = "map CUDA and NCCL to the CPU and Gloo"
_NO_LAUNCH_HELP = "start the script once, for a script that starts its own ranks (mp.spawn, Lightning)"


def _positive(kind: type) -> Callable[[str], float]:
    """Return an argparse type for a positive, finite `int` or `float`."""

    def positive(text: str) -> float:
        value: float = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    positive.__name__ = kind.__name__  # argparse prints it for text that is no number
    return positive


def _add_run_parser(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], parents: list[argparse.ArgumentParser]
) -> argparse.ArgumentParser:
    run = commands.add_parser(
        "run",
        parents=parents,
        conflict_handler="resolve",
        usage="instep run [-n N] [--cpu] [--no-launch] [--survive] [torchrun options] script.py [args]",
        help="run a DDP script on instep, unchanged",
        description="This is torchrun, with instep's DistributedDataParallel in the place of torch's in every rank.",
    )
    own = run.add_argument_group("options that torchrun lacks")
    own.add_argument("-n", dest="nproc_per_node", metavar="N", help="ranks on this host (default: its GPUs, else 2)")
    own.add_argument("--cpu", action="store_true", help=_CPU_HELP)
    own.add_argument("--no-launch", action="store_true", help=_NO_LAUNCH_HELP)
    drift = "what to do about weights that differ between the ranks (default: raise)"
    own.add_argument("--on-drift", choices=["raise", "warn", "heal", "ignore"], help=drift)
    own.add_argument("--survive", action="store_true", help="go on when a rank dies, and start only that one again")
    lease = "with --survive, drop a rank that is silent for S seconds (default: 30)"
    own.add_argument("--lease", type=_positive(float), metavar="S", help=lease)
    run.set_defaults(nproc_per_node=os.environ.get("PET_NPROC_PER_NODE"))
    run.set_defaults(max_restarts=os.environ.get("PET_MAX_RESTARTS"))  # --survive treats "not given" and 0 differently
    return run


def _add_check_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    check = commands.add_parser(
        "check",
        allow_abbrev=False,
        help="watch a script run on stock DDP, and say what is wrong with it",
        description="Watch an unchanged script run on stock DDP, and say what is wrong with it, and on which line.",
        epilog="The exit status is 0 for a clean script, 1 for findings, and 2 if it could not be checked.",
    )
    add = check.add_argument
    add("-n", dest="ranks", type=_positive(int), default=2, metavar="N", help="ranks (default: 2)")
    add("--steps", type=_positive(int), default=50, metavar="K", help="stop after K optimizer steps (default: 50)")
    add("--timeout", type=_positive(float), default=300, metavar="S", help="stop after S seconds (default: 300)")
    add("--json", type=Path, metavar="FILE", help="also write the findings to this file")
    add("--cpu", action="store_true", help=f"{_CPU_HELP}, even if there are enough GPUs")
    add("--no-launch", action="store_true", help=f"{_NO_LAUNCH_HELP}; the checker notices most of those by itself")
    add("--keep-files", action="store_true", help="let the script write to your real files")
    add("--whole-epochs", action="store_true", help="do not end long passes over a DataLoader early")
    add("--hosts", type=_positive(int), default=1, metavar="H", help="tell the ranks that they are on H hosts")
    add("script", help="the training script")
    add("arguments", nargs=argparse.REMAINDER, metavar="args", help="the script's own arguments").required = False
    return check


def _run_check(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Validate the arguments of `instep check`, run it, and return its exit status."""
    from instep._cli.check import check  # here, so that `run` does not import rich
    from instep._cli.ranks import CheckOptions

    if not os.path.isfile(args.script):
        parser.error(f"there is no script at {args.script}")
    if args.ranks % args.hosts or (args.no_launch and args.hosts > 1):
        parser.error("--hosts must divide -n, and needs the ranks that --no-launch leaves to the script")
    if args.json is not None:
        if args.json.is_dir() or not os.access(args.json if args.json.exists() else args.json.parent, os.W_OK):
            parser.error(f"cannot write {args.json}: give --json a file in a folder that exists")
        if args.json.exists() and args.json.samefile(args.script):
            parser.error(f"--json would overwrite the script, {args.script}: name another file")
    return check(CheckOptions(*(getattr(args, name) for name in CheckOptions._fields if name in args)), args.json)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `instep` command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="instep", description="Data-parallel PyTorch training that is right on many ranks, or says why not."
    )
    parser.add_argument("--version", action="version", version=f"instep {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:
        from instep._cli import run  # torch takes seconds to load, and only this command needs it

        return run.run(_add_run_parser(commands, [run.torchrun_options()]), parser.parse_args(arguments))
    _add_run_parser(commands, [])
    return _run_check(_add_check_parser(commands), parser.parse_args(arguments))
