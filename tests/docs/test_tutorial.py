"""Follows the tutorial as a reader does: applies each diff, runs each command, and compares what it prints."""

import re
import signal
import sys

import pytest

from support.manual import assert_same_text, blocks_of, patched, run_program
from support.scripts import ROOT, finish, read_until, started, torchrun

EXAMPLE = ROOT / "examples/tutorial.py"
STEPS_IN_AN_EPOCH = 16
# Runs `script` as a command would. At the step that the page shows, the last rank alone gets a real SIGTERM.
AS_A_COMMAND = """
import contextlib, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

def pre_empt(*_):
    if "job" in globals() and job.rank == job.size - 1 and batch.step + 1 == {last_step}:
        signal.raise_signal(signal.SIGTERM)

register_optimizer_step_post_hook(pre_empt)
sys.argv = {arguments}
with contextlib.suppress(SystemExit):
    exec({script!r})
"""


def commands():
    """Yield each command, with the script as it then is, and the text that the page shows for it."""
    for language, content in blocks_of((ROOT / "docs/tutorial.md").read_text()):
        if language == "python":
            script = content
        elif language == "diff":
            script = patched(script, content)
        elif language == "sh":
            lines = content.splitlines()
        else:
            yield from ((line.partition("#")[0].split(), script, content) for line in lines)


def test_each_step_prints_what_the_page_says(tmp_path):
    for words, script, expected in commands():
        if words[0] == "rm":
            (tmp_path / words[1]).unlink()
            continue
        stop, arguments = re.search(r"stopped after (\d+)", expected), words[words.index("train.py") :]
        code = AS_A_COMMAND.format(last_step=stop and stop[1], arguments=arguments, script=script)
        size = int(words[2]) if words[0] == "torchrun" else 1
        assert_same_text(run_program(code, size, tmp_path)[0][0], expected)


def test_the_example_is_the_finished_script():
    *_, (_, script, _) = commands()
    assert EXAMPLE.read_text().endswith(f'"""\n\n{script}')


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C"])
def test_a_job_that_is_stopped_under_torchrun_resumes_at_another_size_as_if_undisturbed(how, tmp_path):
    with started([*torchrun(2), EXAMPLE, 1000], cwd=tmp_path) as job:
        read_until(job, "epoch 2:")
        job.send_signal(signal.SIGTERM if how == "SIGTERM" else signal.SIGINT)
        output, _ = job.communicate(timeout=60)
    steps = int(re.search(r"stopped after (\d+) steps", output)[1])
    epochs_printed = (steps - 1) // STEPS_IN_AN_EPOCH
    resumed = finish([*torchrun(3), EXAMPLE, epochs_printed + 2], cwd=tmp_path)
    (tmp_path / "run.pt").unlink()
    undisturbed = finish([sys.executable, EXAMPLE, epochs_printed + 2], cwd=tmp_path)
    assert_same_text(resumed, "\n".join(undisturbed.splitlines()[-2:]))
