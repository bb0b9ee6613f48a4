"""What the start-up hook calls in each interpreter of a script that is checked, or run on the CPU."""

import os

from instep._check import probe
from instep._check.frameworks import PRETENDED_GPUS
from instep._compat.ddp import DistributedDataParallel
from instep._compat.patching import patch_and_confirm
from instep._nn.batch_norm import normalise


def install_probe() -> None:
    probe.install(normalise)


def patch_on_cpu() -> None:
    patch_and_confirm()
    probe.on_cpu.install(int(os.environ[PRETENDED_GPUS]), normalise, DistributedDataParallel)
