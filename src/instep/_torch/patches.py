"""Lists every change that the library makes to torch or to the process. Importing instep makes none of them.

The checker's changes are not here: they exist only in the script that `instep check` starts.
"""

from __future__ import annotations

from typing import NamedTuple


class Patch(NamedTuple):
    target: str
    since: str
    purpose: str
    file: str  # that makes it


_FIRST = "the first `replicate`"
PATCHES = (
    Patch("`Variable._execution_engine`", _FIRST, "Sees each backward pass begin and end", "_torch/autograd.py"),
    Patch("Global step hooks, before and after", _FIRST, "Make each step a commit", "_runtime/installing.py"),
    Patch("Clipping, `get_total_norm`, `unscale_`", _FIRST, "Average gradients first", "_torch/clipping.py"),
    Patch("`register_package`", _FIRST, "Keeps spoiled weights from `torch.save`", "_runtime/installing.py"),
    Patch("`_get_active_ddp_module`", _FIRST, "Cuts compiled graphs of replicas at the buckets", "_torch/stock_ddp.py"),
    Patch("A hook on each planned parameter", "each backward", "Launches its bucket", "_sync/buckets/queue.py"),
    Patch("The class of a `.grad` that has left", "each backward", "Shows a later use", "_tensors/touch.py"),
    Patch("An optimizer's last pre-hook", "a step with later hooks", "Meets after them", "_torch/optim.py"),
    Patch("An optimizer's `step`, hooks and pickling", "`shard`", "Steps one share", "_sync/sharding/shard.py"),
    Patch(
        "`Module._load_from_state_dict`",
        "the first `buffers=`",
        "Tells a load from a count",
        "_torch/state_dict_loads.py",
    ),
    Patch("Hooks on `state_dict`", "an aborted collective", "Refuse spoiled weights", "_sync/checkpoint_guard.py"),
    Patch("Handlers of signals", "the first `stop_requested`", "Hear a request to stop", "_base/stop_signals.py"),
    Patch("`_set_worker_signal_handlers`", "a fork after `init`", "Lets workers outlive SIGTERM", "_torch/loaders.py"),
    Patch("The fork server's imports", "`init`", "Let its workers outlive SIGTERM", "_torch/in_forkserver.py"),
    Patch("The exit status", "a late failure, or a host's stop", "Tells the launcher", "_base/exit_status.py"),
    Patch(
        "`get_worker_info`, `RANK`, `WORLD_SIZE`", "while a stream is read", "Keep a share whole", "_torch/loaders.py"
    ),
    Patch("Hooks at exit and at a fork", "the first use of a name", "Close or forget groups", "_runtime/__init__.py"),
    Patch("`gc.freeze`", "a fork of a rank", "Keeps the child from destroying a group", "_runtime/process.py"),
    Patch("The default group, `RANK`, `WORLD_SIZE`", "`--survive`", "Follow the ranks", "_survive/membership.py"),
    Patch("Variables for Gloo and NCCL", "while a group is made", "Set what has no argument", "_base/launchers.py"),
    Patch("Stock DDP's names, `SyncBatchNorm.forward`", "`patch`", "Swap in the drop-in", "_compat/patching.py"),
)
