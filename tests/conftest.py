"""`--device` chooses where the ranks' tensors live, and with that which tests run.

Each device gets a pytest run of its own, since a process that has run a backward or touched a GPU
cannot fork ranks that use an accelerator.
`run_gpu_suite.py` runs those of `--device cuda` within a time limit.

The quick run leaves repeats to `-m slow`: all but n cases of a test marked `quick(n)`, all but one case
on the simulator, and most repeats of a case on the second transport.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.update(NCCL_SOCKET_IFNAME="lo")
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")  # so that asking after CUDA does not start it
os.environ.update(RES_OPTIONS="attempts:0")  # torch's store would ask the name server about each connection
os.environ.pop("INSTEP_TRANSPORT", None)
os.environ.pop("INSTEP_OVERLAP", None)

import contextlib
import gc
import importlib
import random
import warnings

import pytest
import torch._dynamo  # noqa: F401 - optimizers import it; once here is quicker than once in each rank

import instep._public  # noqa: F401 - likewise
from support import platforms, sim
from support.gpu_suite import host

with contextlib.suppress(ImportError):  # the GPU suite runs without it
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    hypothesis.settings.load_profile("seeded")

# The tests of these packages run on every device, except for those in a subfolder named `cpu`.
ON_EVERY_DEVICE = ["parts", "engine", "data", "checkpoint", "api", "nn", "survive"]
NEED_AN_ACCELERATOR = ["gpu", "accelerator"]
ON_AN_ACCELERATOR = NEED_AN_ACCELERATOR + ON_EVERY_DEVICE

# For pytest's own process. A later line overrides an earlier one.
WARNING_FILTERS = [
    "error",
    # Python hides these two by default.
    "ignore::ResourceWarning",
    "ignore::ImportWarning",
    # Torch warns of its own use of TorchScript when `torch.distributed.optim` is imported.
    r"ignore:`torch\.jit\.(script|interface)` is deprecated:DeprecationWarning:torch\.jit\._script",
    # Python 3.12 warns of each fork, since pytest-xdist runs a thread.
    r"ignore:This process .* is multi-threaded, use of fork\(\):DeprecationWarning",
]


def pytest_addoption(parser):
    parser.addoption("--device", choices=list(platforms.ALL), default="cpu", help="where the ranks' tensors live")


def pytest_configure(config):
    device = config.getoption("device")
    platforms.current = platforms.ALL[device]()
    if device != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        _make_warnings_errors(config)  # not on a GPU host, whose libraries we do not choose
    elif "BACKEND_FOR_TESTS" not in os.environ:  # or run_gpu_suite.py has examined the host
        try:
            host.examine()
        except host.NoGpuError as error:
            pytest.exit(str(error), returncode=2)
    if device == "sim":
        sim.build()
    if device == "cpu":
        _import_the_compiler()


def _import_the_compiler():
    """Import what `torch.compile` needs, which would otherwise take a second in each rank that compiles."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script_method` is deprecated")  # torch's own use of it
        importlib.import_module("torch._inductor.compile_fx")


def _make_warnings_errors(config):
    """Make a warning fail the test, unless it comes from a forked process. Ranks have filters of their own."""
    for line in WARNING_FILTERS:
        config.addinivalue_line("filterwarnings", line)
    pytest_pid = os.getpid()

    def drop_the_error_filter():
        if os.getppid() == pytest_pid:
            warnings.filters[:] = [each for each in warnings.filters if each[:3] != ("error", None, Warning)]

    os.register_at_fork(after_in_child=drop_the_error_filter)


def pytest_ignore_collect(collection_path, config):
    folder, is_cpu = collection_path.name, config.getoption("device") == "cpu"
    if collection_path.parent == config.rootpath / "tests" and collection_path.is_dir():
        return (folder in NEED_AN_ACCELERATOR if is_cpu else folder not in ON_AN_ACCELERATOR) or None
    return (folder == "cpu" and not is_cpu) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    device, cases = config.getoption("device"), {}
    for item in items:
        if (allowed := item.get_closest_marker("devices")) is None or device in allowed.args:
            cases.setdefault((item.path, item.originalname), []).append(item)
    chosen = [item for (path, name), alike in cases.items() for item in _thinned(alike, path, name, device)]
    kept = set(chosen)
    for (path, name), alike in cases.items():
        _leave_to_the_slow_run([item for item in alike if item in kept], path, name, device)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = chosen


def _leave_to_the_slow_run(cases, path, name, device):
    """Mark as slow those cases of one test that the quick run leaves out. On a GPU, it leaves out none."""
    cases = [case for case in cases if not case.get_closest_marker("slow")]
    if not cases or device == "cuda":
        return
    shuffled = random.Random(name).sample(cases, len(cases))
    if device == "sim" and path.parent.name in ON_EVERY_DEVICE:
        left_out = shuffled if cases[0].get_closest_marker("slow_on_sim") else shuffled[1:]
    elif marker := cases[0].get_closest_marker("quick"):
        left_out = shuffled[marker.args[0] :]
    elif device == "cpu" and not {"transport", "survive"} & {path.parent.name, path.parent.parent.name}:
        left_out = _repeats_on_the_other_transport(cases, keeps_a_pair=path.parent.name == "engine", seed=name)
    else:
        left_out = []
    for case in left_out:
        case.add_marker(pytest.mark.slow)


def _repeats_on_the_other_transport(cases, keeps_a_pair, seed):
    """Of each two cases that differ only in their transport, return one. The transport that stays alternates.

    With `keeps_a_pair`, a test that has only one such pair keeps both.
    """
    by_arguments = {}
    for case in cases:
        arguments = dict(case.callspec.params) if hasattr(case, "callspec") else {}
        if transport := arguments.pop("transport", None):
            if len(cases) == 2:
                arguments.pop("size", None)  # as from `like_one_process`, which gives each transport its own size
            by_arguments.setdefault(tuple(map(id, arguments.values())), {})[transport] = case
    pairs = [pair for pair in by_arguments.values() if len(pair) == 2]
    if keeps_a_pair and len(pairs) == 1:
        return []
    # By the parity of the index's bits, so that the transport does not vary in step with an argument of two values.
    transports = random.Random(seed).sample(["shm", "group"], 2)
    return [pair[transports[index.bit_count() % 2]] for index, pair in enumerate(pairs)]


def _thinned(cases, path, name, device):
    """Keep a few cases of a test on the simulator and one on a GPU, since accelerators are slow to start."""
    if device == "cpu" or path.parent.name not in ON_EVERY_DEVICE or len(cases) == 1:
        return cases
    if device == "cuda":
        cases = [case for case in cases if not case.get_closest_marker("slow")] or cases
        return [min(cases, key=lambda case: case.callspec.params.get("size", 2))]
    draw, slow = random.Random(name), [case for case in cases if case.get_closest_marker("slow")]
    cases = [case for case in cases if case not in slow]
    transport = draw.choice(["shm", "group"])
    cases = [case for case in cases if case.callspec.params.get("transport", transport) == transport]
    return draw.sample(cases, min(len(cases), 3 if "random" in name else 2)) + slow[:3]


def pytest_collection_finish():
    gc.freeze()  # or each forked rank's collector would walk, and so copy, all of torch


@pytest.fixture(params=["shm", "group"])
def transport(request, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", request.param)
    return request.param


@pytest.fixture(params=[pytest.param("shm", marks=pytest.mark.slow), "group"])
def transport_of_a_script(request, monkeypatch):
    """Real interpreters start slowly, so the quick tests take one transport."""
    monkeypatch.setenv("INSTEP_TRANSPORT", request.param)


@pytest.fixture(params=["shm", pytest.param("group", marks=pytest.mark.slow)])
def each_transport_in_the_slow_run(request, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", request.param)


@pytest.fixture
def group_transport(monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "group")


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    """Make a temporary folder the working directory."""
    monkeypatch.chdir(tmp_path)
