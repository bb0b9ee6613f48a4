"""The probe, which runs inside each rank. It changes no result, except that it ends long epochs early."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from instep._checker import journal
from instep._checker.probe.data import epochs, shards, shortening
from instep._checker.probe.model import changes, loads, order, wrappers
from instep._checker.probe.recorder import recorder
from instep._checker.probe.script import file_uses, late_mounts, on_cpu, spawning
from instep._checker.probe.script.devices import device_requests, watch_device_count
from instep._checker.probe.training import backward_passes, collectives, gathers, local_gradients, schedulers, steps
from instep._torch.distributed import accelerator_count
from instep._torch.stock_ddp import StockDDP
from instep._utils.monkey_patching import AfterImport


def install(sync_batch_norm: Callable[..., Tensor], after_import: AfterImport) -> None:
    """Patch torch to observe the script. `sync_batch_norm` is that layer's forward pass for the CPU."""
    of_the_model = (
        collectives,
        gathers,
        wrappers,
        order,
        changes,
        backward_passes,
        local_gradients,
        steps,
        schedulers,
        loads,
    )
    for observer in (recorder, *of_the_model, shards, epochs, shortening):
        observer.install()
    settings = recorder.settings
    file_uses.install(after_import)
    if settings["is_sandboxed"]:
        late_mounts.install(after_import, settings["folder"])
    spawning.install(lambda: journal.post(settings["folder"], journal.STARTS_RANKS), journal.LAUNCHED)
    if settings["cpu"] or accelerator_count() < settings["ranks"]:
        journal.post(settings["folder"], journal.ON_CPU)
        on_cpu.install(settings["ranks"] // settings["hosts"], sync_batch_norm, StockDDP)
        device_requests.install()
        backward_passes.on_backward.append(device_requests.write)
    else:
        watch_device_count()
