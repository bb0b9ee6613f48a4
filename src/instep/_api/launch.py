"""`launch`, which runs a function on several ranks, from a notebook or a plain script."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from instep._checkpoint import background_save
from instep._torch import stores
from instep._utils.argument_checks import check_whole_number
from instep._utils.errors import ArgumentTypeError, InstepError, PeerError
from instep._utils.orphans import exit_with_parent

Result = TypeVar("Result")
# Each rank is a new interpreter that runs this. CUDA does not survive a fork, and multiprocessing's "spawn" would run
# the user's script again. The call, the results and the exceptions are passed as files in a temporary folder.
_RANK_MAIN = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import instep._api.launch as m; m.run_rank()"


class _RankFailure(NamedTuple):
    """An exception that a rank has raised. These sort so that the likeliest cause of the others comes first."""

    is_peer_error: bool  # so it only follows from another rank's failure
    time: float
    rank: int
    trace: str
    error: bytes  # pickled, or empty if that failed


def launch(function: Callable[..., Result], n: int, *args: Any, **kwargs: Any) -> list[Result]:
    """Run a function on `n` new ranks of this host, from a notebook or a plain script. Not collective.

    The ranks are new interpreters, as under torchrun, so this works after CUDA has started, and needs no `if __name__`
    guard. They get the function and whatever it uses by cloudpickle. Call `instep.init()` inside it.

    Args:
        function: What each rank runs.
        n: The number of ranks.
        *args: Positional arguments for the function.
        **kwargs: Keyword arguments for the function.

    Returns:
        What the function has returned on each rank, in rank order.

    Raises:
        Exception: The first exception that a rank has raised, with that rank's traceback as its cause.
        PeerError: A rank has died without an exception.

    Examples:
        ```python
        import instep

        def work(offset):
            return instep.init().rank + offset

        print(instep.launch(work, 2, 10))  # prints: [10, 11]
        ```
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    from instep._api.pickling import pickled  # so that only `launch` needs cloudpickle

    if not callable(function):
        raise ArgumentTypeError(
            f"function is a {type(function).__name__}.\nPass the function itself, and do not call it."
        )
    n = check_whole_number("n", n, least=1)
    # The source of notebook cells, which the ranks need for their tracebacks.
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) > 1 and not os.path.exists(name)}
    with tempfile.TemporaryDirectory(prefix="instep-") as name, _keeping_signal_handlers():
        folder = Path(name)
        (folder / "call").write_bytes(pickled((function, args, kwargs, cells), "the function or its arguments"))
        (folder / "parent").write_text(str(os.getpid()))
        store = stores.host_on_loopback()
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=n,
            logs_specs=DefaultLogsSpecs(name),
            run_id=folder.name,
            rdzv_backend="static",
            rdzv_endpoint=f"{store.host}:{store.port}",
            rdzv_configs={"rank": 0},
            max_restarts=0,
        )
        try:
            elastic_launch(config, sys.executable)("-u", "-c", _RANK_MAIN, json.dumps(list(map(str, sys.path))), name)
        except SignalException as stop:
            raise (KeyboardInterrupt() if stop.sigval == signal.SIGINT else SystemExit(128 + stop.sigval)) from None
        except ChildFailedError as failed:
            exits = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        else:
            return [_read_result(folder, rank) for rank in range(n)]
        raise _first_error(folder, exits)


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers. Torch's launcher leaves its own, and a notebook could not be interrupted again."""
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _read_result(folder: Path, rank: int) -> Any:
    if not (path := folder / f"{rank}.result").exists():
        raise InstepError(f"rank {rank} left before its function returned.\nReturn from it, and do not exit.")
    return pickle.loads(path.read_bytes())


def _first_error(folder: Path, exits: dict[int, int]) -> BaseException:
    """Return the exception to raise for a failed launch. `exits` has the exit status of each rank that failed."""
    failures = sorted(_RankFailure(*pickle.loads(path.read_bytes())) for path in folder.glob("*.failure"))
    # Ranks that died with no exception. The launcher ends the survivors with SIGTERM, so those come last.
    silent = sorted(exits.keys() - {failure.rank for failure in failures}, key=lambda r: exits[r] == -signal.SIGTERM)
    if not failures or (silent and exits[silent[0]] != -signal.SIGTERM and failures[0].is_peer_error):
        rank, status = silent[0], exits[silent[0]]
        end = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        return PeerError(f"rank {rank} {end}, with no exception.\nSee its output, and check the memory.", ranks=[rank])
    first = failures[0]
    remote = PeerError(f"rank {first.rank} failed.\n{first.trace}", ranks=[first.rank])
    try:
        error: BaseException = pickle.loads(first.error)
    except Exception:  # not every exception can be unpickled
        return remote
    error.__cause__ = remote
    return error


def run_rank() -> None:
    """Run the pickled call in a process that `launch` has started, and write its result or its exception."""
    from instep._api.pickling import pickled

    folder, rank = Path(sys.argv[2]), int(os.environ["RANK"])
    del sys.argv[1:]
    os.environ.update(stores.loopback_variables())
    exit_with_parent(int((folder / "parent").read_text()))  # `getppid` would miss a parent that is dead already
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["WORLD_SIZE"])))
    try:
        function, args, kwargs, cells = pickle.loads((folder / "call").read_bytes())
        linecache.cache.update(cells)
        result = function(*args, **kwargs)
        background_save.finish()
        (folder / f"{rank}.result").write_bytes(pickled(result, "the function's result"))
    except Exception as error:
        pickled_error = b""
        with contextlib.suppress(InstepError):
            pickled_error = pickled(error, "the error")
        failure = _RankFailure(isinstance(error, PeerError), time.time(), rank, traceback.format_exc(), pickled_error)
        (partial := folder / f"{rank}.partial").write_bytes(pickle.dumps(tuple(failure)))
        partial.rename(folder / f"{rank}.failure")
        os._exit(1)  # an orderly exit may wait for the other ranks
