"""Records which GPU each rank asks for, while all are mapped to the CPU."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from instep._checker import local_rank
from instep._checker.journal import Line
from instep._checker.probe.recorder import here, recorder
from instep._torch.distributed import MODULES_WITH_INIT_PROCESS_GROUP
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import is_user_frame


class DeviceRequests:
    """The GPUs that this rank has asked for, and on which lines."""

    def __init__(self) -> None:
        self.current = self.last = 0
        self._lines: dict[int | None, Line] = {}  # by the GPU; None is whichever is current when it is used
        self._is_own_choice = False  # a framework that starts the ranks' group would choose their GPUs too

    def record(self, index: int | None, is_a_name: bool = False) -> None:
        """Record a request. `is_a_name` is true for a `torch.device`, which picks its GPU only when it is used."""
        self.last = self.current if index is None else index
        self._lines.setdefault(index if is_a_name else self.last, here())

    def write(self) -> None:
        """Write the requests to the journal, once, if the script itself started the process group."""
        if self._lines and self._is_own_choice:
            lines = {self.current if index is None else index: line for index, line in reversed(self._lines.items())}
            recorder.write("devices", lines=lines, visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._is_own_choice = False

    def install(self) -> None:
        def start_group(original: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(2)
            while caller.f_back and caller.f_globals["__name__"].startswith("instep"):
                caller = caller.f_back
            self._is_own_choice |= is_user_frame(caller)
            return original(*args, **kwargs)

        for owner in MODULES_WITH_INIT_PROCESS_GROUP:
            monkey_patch(owner, "init_process_group")(start_group)


device_requests = DeviceRequests()


def watch_device_count() -> None:
    """On real GPUs: notice a script that counts them, since `rank % device_count()` is a local rank too."""

    def count(original: Any) -> Any:
        if is_user_frame(sys._getframe(2)):
            local_rank.post_notice()
        return original()

    for module in (torch.cuda, torch.accelerator):
        monkey_patch(module, "device_count")(count)
