"""Notices a script that starts ranks of its own, although the command has started it as one."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import Any

from instep._torch.distributed import MODULES_WITH_INIT_PROCESS_GROUP
from instep._utils.monkey_patching import monkey_patch


def install(tell_the_command: Callable[[], None], variable: str) -> None:
    """Call `tell_the_command` if a child of `multiprocessing` starts a process group while `variable` is set.

    A process unsets the variable when it starts its own group, since its children are then helpers and not ranks.
    """

    def start_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        while multiprocessing.parent_process() is not None and variable in os.environ:
            tell_the_command()
            signal.pause()  # the command starts again
        os.environ.pop(variable, None)
        return original(*args, **kwargs)

    for owner in MODULES_WITH_INIT_PROCESS_GROUP:
        monkey_patch(owner, "init_process_group")(start_group)
