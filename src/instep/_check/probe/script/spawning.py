"""Notices a script that starts ranks of its own, although the command has started it as one."""

from __future__ import annotations

import multiprocessing
import signal
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from instep._base.wrapping import around
from instep._check import journal
from instep._check.probe.recorder import recorder


def install() -> None:
    def start_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        while multiprocessing.parent_process() is not None:
            journal.post(recorder.settings["folder"], journal.STARTS_RANKS)
            signal.pause()  # the command starts again
        return original(*args, **kwargs)

    for owner in (dist, distributed_c10d):
        around(owner, "init_process_group")(start_group)
