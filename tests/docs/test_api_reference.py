"""Each public name is in the reference, and its docstring has an example that prints what it says."""

import contextlib
import gc
import inspect
import io
import os
import re
import sys
import textwrap

import pytest
import torch

import instep
from support.ranks import alone, run
from support.scripts import ROOT, finish, write

FULLY_SHOWN = (instep.Batches, instep.Batch, instep.Job)  # each of their members needs an example


def members_of(cls):
    return {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}


def docstrings():
    for name in instep.__all__:
        public = getattr(instep, name)
        yield name, public.__doc__
        for member, value in members_of(public).items() if isinstance(public, type) else ():
            if callable(value) or isinstance(value, property):
                yield f"{name}.{member}", value.__doc__


DOCSTRINGS = {name: inspect.cleandoc(text or "") for name, text in docstrings()}
EXAMPLES = {
    name: textwrap.dedent(match[1])
    for name, text in DOCSTRINGS.items()
    if (match := re.search(r"^Examples:\n +```python\n(.*?)^ +```\Z", text, re.M | re.S))
}
IN_RANKS = [name for name in EXAMPLES if name != "launch"]  # which starts ranks of its own


def promised(name):
    return re.findall(r"# prints: (.*)", EXAMPLES[name])


def run_examples(names, folder):
    """Run the examples one after the other in this process, and return the lines that each has printed."""
    os.chdir(folder)
    torch.set_default_dtype(torch.float32)
    printed = {}
    for name in names:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(EXAMPLES[name], f"the example of {name}", "exec"), {"__name__": "__main__"})
        printed[name] = output.getvalue().splitlines()
        gc.collect()  # which releases its models
    return printed


def test_the_page_has_each_public_name_once():
    names = re.findall(r"^::: instep\.(\w+)$", (ROOT / "docs/reference/api.md").read_text(), re.M)
    assert sorted(names) == sorted(instep.__all__)


def test_each_public_name_has_an_example_that_uses_it():
    assert sum(text.count("```py") for text in DOCSTRINGS.values()) == len(EXAMPLES)
    assert [name for name in instep.__all__ if f"instep.{name}" not in EXAMPLES.get(name, "")] == []
    assert all(map(promised, EXAMPLES))


@pytest.mark.parametrize("cls", FULLY_SHOWN)
def test_each_member_has_a_docstring_and_is_used_in_an_example_of_its_class(cls):
    code = "".join(example for name, example in EXAMPLES.items() if name.partition(".")[0] == cls.__name__)
    for member in members_of(cls):
        assert DOCSTRINGS[f"{cls.__name__}.{member}"]
        assert re.search(rf"\.{member}\b", code), member


def test_each_argument_is_described():
    as_in_torch = {"DistributedDataParallel", "SyncBatchNorm", "DistributedSampler.set_epoch"}
    in_prose = {"Job.print", "Job.any"}
    not_constructed = {"Batch", "Job", "Stats", "RankStats", "PeerError"}
    for name, text in DOCSTRINGS.items():
        owner, _, member = name.partition(".")
        public = getattr(getattr(instep, owner), member) if member else getattr(instep, owner)
        if name in as_in_torch | in_prose | not_constructed or owner == "DistributedDataParallel" or not text:
            continue
        if callable(public) and not (isinstance(public, type) and issubclass(public, Exception)):
            section = text.partition("Args:\n")[2].partition("\n\n")[0]
            arguments = [each for each in inspect.signature(public).parameters if each != "self"]
            assert re.findall(r"^    \**(\w+):", section, re.M) == arguments, name


def test_the_examples_print_what_they_say_on_two_ranks(tmp_path):
    first, second = run(lambda _: run_examples(IN_RANKS, tmp_path), 2)
    assert first == {name: promised(name) for name in IN_RANKS}
    assert not any(second.values())


def test_the_examples_run_under_plain_python(tmp_path):
    names = [name for name in IN_RANKS if name != "DistributedDataParallel"]  # which needs a group, and says so
    printed = alone(lambda _: run_examples(names, tmp_path))
    need_two_ranks = {"MismatchError", "DriftError", "PeerError"}
    assert {name for name in names if len(printed[name]) != len(promised(name))} == need_two_ranks


@pytest.mark.slow
def test_the_example_of_launch(tmp_path):
    output = finish([sys.executable, write(tmp_path, EXAMPLES["launch"])])
    assert output.splitlines()[-1:] == promised("launch")


@pytest.mark.slow
def test_mypy_sees_each_public_name(tmp_path):
    lines = ["import instep", *(f"reveal_type(instep.{name})" for name in instep.__all__), "instep.replicat"]
    script = write(tmp_path, "\n".join(lines))
    output = finish([sys.executable, "-m", "mypy", script], status=1, cwd=ROOT, MYPYPATH=str(ROOT / "src"))
    assert len(re.findall(r'Revealed type is "def ', output)) == len(instep.__all__), output
    assert re.findall(r'error: Module has no attribute "(\w+)"', output) == ["replicat"] and "Found 1 error" in output
