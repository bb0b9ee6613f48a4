"""A newcomer must be able to follow a step, so the functions that it runs through are counted."""

import sys
from pathlib import Path

import pytest

import instep
from support.ranks import data, net, run, sgd

PACKAGE = str(Path(instep.__file__).parent)


def functions_in_a_steady_step(job):
    model = instep.replicate(net())
    optimizer, functions = sgd(model), set()

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PACKAGE) and not code.co_name.startswith("<"):
            functions.add(code)

    for step in range(30):
        sys.setprofile(note if step == 29 else None)
        optimizer.zero_grad()
        model(data(job.rank, step)).sum().backward()
        optimizer.step()
    sys.setprofile(None)
    return len(functions)


@pytest.mark.devices("cpu")
def test_a_steady_step_on_one_host_runs_through_few_functions(monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "shm")
    assert 50 < run(functions_in_a_steady_step)[0] <= 150
