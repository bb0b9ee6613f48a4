"""Every message can be found on the page of errors, and the page's advice on running out of memory works."""

import ast
import re
import sys

import pytest
import torch
import torch.nn.functional as F

import instep
from support.manual import PROGRAMS
from support.ranks import data, launch, net, run, sgd
from support.scripts import ROOT

sys.path.append(str(ROOT / "tools"))
import index_errors

BY_HAND, _, INDEX = index_errors.PAGE.read_text().partition(index_errors.MARKER)
STALE = "run `python tools/index_errors.py`"


def test_the_index_is_up_to_date():
    assert index_errors.index_of(ROOT / "src/instep").splitlines() == INDEX.splitlines(), STALE


def test_the_first_words_of_each_raised_text_are_on_the_page():
    """This finds the texts without the script, and so holds it to account."""
    missing, count = [], 0
    for path in (ROOT / "src/instep").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args
            if is_call and node.func.id in {"warn", *(cls.__name__ for cls in error_classes())}:
                text = node.args[0]
                pieces = [each.value for each in getattr(text, "values", [text]) if isinstance(each, ast.Constant)]
                if words := re.search(r"[\w']{2,} [\w']+ [\w']+", re.split(r"\n|\. ", "…".join(pieces))[0]):
                    count += 1
                    missing += [f"{path.name}:{node.lineno} {words[0]}"] * (words[0] not in INDEX)
    assert count > 150 and missing == [], STALE


def error_classes(cls=instep.InstepError):
    yield cls
    for subclass in cls.__subclasses__():
        yield from error_classes(subclass)


def test_each_class_of_error_is_explained():
    assert [
        cls.__name__ for cls in error_classes() if f"{cls.__name__}`" not in BY_HAND and cls.__name__[0] != "_"
    ] == []


def test_the_script_finds_a_message_however_it_is_put_together(tmp_path):
    source = '''
_TEXT = "a constant is wrong.\\nMove it."

def refuse(what, fix):
    """A docstring is no message, and stays out."""
    raise RefusalError(f"it cannot run with {what}.\\n{fix}")

def explain(name):
    return f"the ranks have lost {name}.\\n{table(name)}\\nThat is bad. Restart the job."

def check(size):
    warn(f"size is {size}. Pass less.")
    log.warning("instep: it took %d s.", size)
    refuse("hooks", "Remove them.")
    refuse("a closure", "Leave it out.")
    raise MismatchError(_TEXT)
'''
    (tmp_path / "new.py").write_text(source)
    assert re.findall(r"^\| (`.*) \|$", index_errors.index_of(tmp_path), re.M) == [
        "`a constant is wrong.` | Move it.",
        "`instep: it took … s.` | —",
        "`it cannot run with a closure.` | Leave it out.",
        "`it cannot run with hooks.` | Remove them.",
        "`size is ….` | Pass less.",
        "`the ranks have lost ….` | Restart the job.",
    ]


def test_real_errors_match_a_row(tmp_path):
    def scenario(job):
        instep.init(seed=0)
        model, baseline, texts = instep.replicate(net()), torch.zeros(()), []
        optimizer = sgd(model)
        (batch,) = instep.Batches(data(0, 0, 8, 3), batch_size=8, parts=4)

        def drift():
            model[0].bias.data.add_(job.rank)
            instep.verify(model)

        for mistake in [
            lambda: instep.replicate(net(), timeout=-1),
            lambda: instep.replicate(net(3 + job.rank)),
            lambda: optimizer.step() if job.rank else model(data(0, 0)).sum().backward(),
            lambda: list(batch),
            lambda: batch.map(lambda x: baseline.add_(x.sum()) + 0),
            lambda: batch.map(instep.gather),
            lambda: batch.map(lambda x: x[:, : 1 + batch.part % 2]),
            lambda: instep.load(tmp_path / "none.pt"),
            lambda: instep.shard(torch.optim.LBFGS(model.parameters())),
            drift,
        ]:
            optimizer.zero_grad()
            with pytest.raises(instep.InstepError) as raised:
                mistake()
            texts.append(str(raised.value))
        return texts

    forms = [form for cell in re.findall(r"^\| (`.*`) \|", INDEX, re.M) for form in re.findall(r"`([^`]+)`", cell)]
    patterns = [".*".join(map(re.escape, form.split("…"))) for form in forms if len(form.replace("…", "")) > 10]
    for text in run(scenario)[0]:
        text = re.sub(r"^rank 0 could not load \S+ ", "", text)  # as the section on checkpoints says
        assert any(re.match(pattern, text) for pattern in patterns), text


def test_training_goes_on_after_one_rank_runs_out_of_memory(transport):
    def scenario(job):
        calls, mse_loss = iter(range(8)), F.mse_loss

        def fail(_):
            raise torch.OutOfMemoryError

        def failing_loss(output, target):
            call = next(calls)
            if job.rank == 1 and call == 2:  # in the forward pass, so the other rank's gradient still counts
                fail(None)
            if job.rank == 0 and call == 5:  # in the backward pass, so all leave out the step
                output.register_hook(fail)
            return mse_loss(output, target)

        F.mse_loss = failing_loss
        exec(PROGRAMS["reference/errors#a-backward-pass-failed-on-another-rank"].code, names := {})
        instep.verify(names["model"])
        return names["steps"]

    assert launch(scenario) == [7, 7]
