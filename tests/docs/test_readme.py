"""The README's diff is examples/train.py, changes no result, and prints what the README says."""

import sys

import pytest
import torch

from support.manual import assert_same_text, blocks_of, run_program, sides_of
from support.scripts import ROOT, finish, torchrun

BLOCKS = blocks_of((ROOT / "README.md").read_text())
BEFORE, AFTER = sides_of(next(content for language, content in BLOCKS if language == "diff"))
AFTER = AFTER.removeprefix("import instep\n")  # which the example has further up
PRINTED = next(content for language, content in BLOCKS if language == "text")
EXAMPLE = ROOT / "examples/train.py"


@pytest.mark.parametrize("size", [1, 3])
def test_the_example_is_the_diff_and_prints_the_readmes_figures(size, tmp_path):
    assert EXAMPLE.read_text().endswith(AFTER)
    assert_same_text(run_program(EXAMPLE.read_text(), size, tmp_path)[0][0], PRINTED)


def test_without_shuffling_and_dropout_the_port_gets_the_plain_scripts_weights(tmp_path):
    set_up = EXAMPLE.read_text().removesuffix(AFTER) + "DataLoader, device = torch.utils.data.DataLoader, 'cpu'\n"

    def weights(script, size):
        code = (set_up + script).replace("Dropout(0.1)", "Dropout(0)").replace("shuffle=True", "shuffle=False")
        return run_program(code, size, tmp_path)[-1][1]["model"]

    torch.testing.assert_close(weights(AFTER, 3), weights(BEFORE, 1))


@pytest.mark.slow
def test_python_and_torchrun_print_the_same_figures(tmp_path):
    alone, three = (finish([*start, EXAMPLE], cwd=tmp_path) for start in ([sys.executable], torchrun(3)))
    assert alone == three
    assert_same_text(alone, PRINTED)
