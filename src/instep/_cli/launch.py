"""Starts a script so that each of its interpreters is prepared once it imports torch."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from torch.distributed import run as torchrun


def launch(args: Namespace, prepare: Callable[[], object]) -> None:
    """Do as torchrun does with `args`. With `no_launch`, become the script."""
    paths = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), INSTEP_PREPARE=f"{prepare.__module__}:{prepare.__name__}")
    if args.no_launch:
        python = [] if args.no_python else [sys.executable, *["-m"] * args.module]
        command = [*python, args.training_script, *args.training_script_args]
        os.execvp(command[0], command)
    if args.start_method == "fork":  # such ranks start no interpreter
        prepare()
    torchrun.run(args)
