"""The functions that the start-up hook calls in each of the script's interpreters, once torch is imported."""

import os

from instep._checker import probe
from instep._checker.frameworks import PRETENDED_GPUS
from instep._cli import self_spawning
from instep._dropin.ddp import DistributedDataParallel
from instep._dropin.patching import patch_and_confirm
from instep._nn.batch_norm import sync_batch_norm_forward
from instep._torch.stores import keep_the_scripts_store_on_loopback
from instep._utils.boot.sitecustomize import after_import


def install_probe() -> None:
    """Prepare an interpreter for `instep check`."""
    keep_the_scripts_store_on_loopback(is_one_host=True)
    probe.install(sync_batch_norm_forward, after_import)


def patch() -> None:
    """Prepare an interpreter for `instep run`."""
    patch_and_confirm()
    self_spawning.signal_if_ranks_are_spawned()
    keep_the_scripts_store_on_loopback(is_one_host=False)


def patch_on_cpu() -> None:
    """Prepare an interpreter for `instep run --cpu`."""
    patch()
    probe.on_cpu.install(int(os.environ[PRETENDED_GPUS]), sync_batch_norm_forward, DistributedDataParallel)
