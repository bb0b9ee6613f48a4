"""`instep run`: torchrun, with `instep.patch` applied in each of the script's interpreters when it imports torch."""

from __future__ import annotations

import argparse
import importlib
import os
import sys

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

from instep._checker.frameworks import PRETENDED_GPUS
from instep._cli import ranks, self_spawning, start
from instep._cli.torchrun import launch, launch_alone
from instep._survive.host import run_host
from instep._torch.distributed import accelerator_count
from instep._utils import boot

torchrun_options = torchrun.get_args_parser
_USED_WITH_NO_LAUNCH = {"command", "cpu", "on_drift", "no_launch", "module", "no_python"}
_USED_WITH_NO_LAUNCH |= {"training_script", "training_script_args"}


def _check_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Exit with a usage error if options contradict each other, or would have no effect."""
    if args.no_launch:
        # With --cpu, -n is the number of GPUs that the script is told of.
        usable = _USED_WITH_NO_LAUNCH | ({"nproc_per_node"} if args.cpu else set())
        defaults = vars(parser.parse_args(["script"]))
        if unused := [name for name, value in vars(args).items() if name not in usable and value != defaults[name]]:
            option = "-n" if unused[0] == "nproc_per_node" else f"--{unused[0].replace('_', '-')}"
            parser.error(f"{option} has no effect with --no-launch, where the script starts its ranks. Drop one.")
    if args.lease is not None and not args.survive:
        parser.error("--lease has no effect without --survive. Add that, or drop it.")
    if args.survive and (args.no_python or args.run_path):
        parser.error("--survive runs the script itself, so it takes neither --no-python nor --run-path. Drop that.")
    if args.survive and not args.module and not os.path.isfile(args.training_script):
        parser.error(f"there is no script at {args.training_script}")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Run the script on its ranks, and return the exit status."""
    _check_options(parser, args)
    if ":" in args.nnodes:  # with the store that torchrun's agents share, a host that comes later never gets in
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    if args.on_drift:
        os.environ["INSTEP_ON_DRIFT"] = args.on_drift
    if args.cpu:
        args.nproc_per_node = "2" if args.nproc_per_node in (None, "gpu") else args.nproc_per_node
        gpus = torchrun.determine_local_world_size(args.nproc_per_node)
        os.environ.update({PRETENDED_GPUS: str(gpus), "CUDA_VISIBLE_DEVICES": ""})
    args.nproc_per_node = args.nproc_per_node or str(accelerator_count() or 2)
    return record(_launch)(args) or 0


def _launch(args: argparse.Namespace) -> int:
    """Start the ranks as torchrun would, each with a hook that applies the patch. With --no-launch, exec the script."""
    # By name, since that module imports the whole engine, which only the ranks need.
    module, prepare = "instep._cli.prepare", "patch_on_cpu" if args.cpu else "patch"
    at_start = "instep._cli.start:for_the_cpu" if args.cpu else ""
    os.environ.update(boot.environment_variables(at_start, f"{module}:{prepare}"))
    python = [] if args.no_python else [sys.executable, *["-m"] * args.module]
    command, variables = [*python, args.training_script, *args.training_script_args], dict(os.environ)
    if args.no_launch:
        os.execvp(command[0], command)
    can_rerun = args.nnodes in ("1", "1:1") and not args.survive

    def rerun_without_launcher() -> None:
        """Replace this process with the script, which has turned out to start its own ranks."""
        if not can_rerun:
            sys.stderr.write(
                "instep: the script starts its own ranks. Pass --no-launch, and no option of torchrun's.\n"
            )
            os._exit(2)
        print(
            "instep: the script starts its own ranks, so it is run again, as with --no-launch.",
            file=sys.stderr,
            flush=True,
        )
        os.execvpe(command[0], command, ranks.free_master_address() | variables)

    if args.start_method == "spawn" and not args.run_path:  # otherwise the ranks are children of multiprocessing too
        self_spawning.restart_on_signal(rerun_without_launcher)
    if args.start_method == "fork":  # forked ranks start no interpreter, so the hook would never run
        start.for_the_cpu()
        getattr(importlib.import_module(module), prepare)()
    if args.survive:
        return run_host(args, launch_alone)
    args.max_restarts = args.max_restarts or 0
    launch(args)
    return 0
