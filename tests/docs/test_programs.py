"""Each program in the manual runs, prints what the page says, and ends alike on one rank and on three."""

import itertools

import pytest
import torch

from support.manual import PAGES, PROGRAMS, assert_same_text, run_program
from support.ranks import Raised, assert_same_bits

CASES = [
    pytest.param(name, transport, id=name, marks=[pytest.mark.slow] * ("slow" in program.marks))
    for (name, program), transport in zip(PROGRAMS.items(), itertools.cycle(["shm", "group"]))
    if "own test" not in program.marks
]


def test_no_program_is_missed():
    assert sum(page.read_text().count("```py") for page in PAGES) == len(PROGRAMS)


@pytest.mark.parametrize(("name", "transport"), CASES, indirect=["transport"])
def test_a_program(name, transport, tmp_path):
    program = PROGRAMS[name]
    if "raises" in program.marks:
        for result in run_program(program.code, 3, tmp_path, may_raise=True):
            assert isinstance(result, Raised), result
            assert " ".join(result.text.split())[:40] in " ".join(program.output.split()), result.trace
        return
    (printed, states), *others = run_program(program.code, 3, tmp_path / "three")
    assert printed or states, "there is nothing to compare"
    if program.output is not None:
        assert_same_text(printed, program.output)
    if "differs" not in program.marks:
        ((printed_alone, states_alone),) = run_program(program.code, 1, tmp_path / "one")
        assert_same_text(printed, printed_alone)
        torch.testing.assert_close(states, states_alone, rtol=1e-3, atol=1e-4)
        for _, their_states in others:
            assert_same_bits(their_states, states)
