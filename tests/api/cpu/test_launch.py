"""`launch`, from a Jupyter kernel and from a plain script."""

import os
import sys
import threading

import pytest
from jupyter_client.manager import start_new_kernel

import instep
from support import scripts

DEFINITIONS = """
import os, signal, torch, instep

class Net(torch.nn.Linear):
    pass

def gradient(scale):
    job = instep.init(seed=0)
    model = instep.replicate(Net(1, 1))
    model(torch.tensor([scale * job.rank])).backward()
    job.print("printed by a rank")
    return model, job.rank, model.weight.grad.item()

def fail():
    job = instep.init()
    if job.rank == 1:
        {}["the key"]
    job.barrier()

Net(1, 1)(torch.ones(1)).backward()  # a fork would not survive autograd's threads, as it does not survive CUDA
"""


@pytest.mark.slow
def test_functions_and_classes_of_a_cell_in_a_real_kernel(tmp_path):
    variables = {"PYTHONPATH": scripts.IMPORT_PATH, "IPYTHONDIR": str(tmp_path)}
    variables.update({name: value for name, value in os.environ.items() if name not in variables})
    del variables["PYTEST_CURRENT_TEST"]  # with it, the kernel does not capture its children's output
    manager, client = start_new_kernel(cwd=tmp_path, env=variables)

    def execute(cell):
        shown = []
        reply = client.execute_interactive(cell, timeout=90, output_hook=lambda message: shown.append(message))
        return reply["content"], "".join(message["content"].get("text", "") for message in shown)

    try:
        execute("%colors nocolor\n" + DEFINITIONS)
        _, shown = execute("print([(type(m) is Net, *rest) for m, *rest in instep.launch(gradient, 2, 4.0)])")
        assert "[(True, 0, 2.0), (True, 1, 2.0)]" in shown and "printed by a rank" in shown
        reply, _ = execute("instep.launch(fail, 2)")
        trace = "\n".join(reply["traceback"])
        assert reply["ename"] == "KeyError" and "rank 1 failed" in trace and '{}["the key"]' in trace, trace
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_script_with_no_main_guard_and_a_rank_that_is_killed(tmp_path):
    source = f"""{DEFINITIONS}
def die():
    job = instep.init()
    signal.raise_signal(signal.SIGKILL) if job.rank == 2 else job.barrier()

print([result[1:] for result in instep.launch(gradient, 3, 2.0)])
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
instep.launch(die, 3)
"""
    output = scripts.finish([sys.executable, scripts.write(tmp_path, source)], status=1)
    assert "[(0, 2.0), (1, 2.0), (2, 2.0)]" in output and "PeerError: rank 2 was killed by SIGKILL" in output


@pytest.mark.parametrize(
    ("arguments", "kind", "phrase"),
    [
        ((None, 2), TypeError, "do not call it"),
        ((print, 0), ValueError, "n is 0"),
        ((print, 2, threading.Lock()), TypeError, "cannot go to another process"),
    ],
)
def test_bad_arguments(arguments, kind, phrase):
    with pytest.raises(kind, match=phrase):
        instep.launch(*arguments)
