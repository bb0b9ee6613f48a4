"""Finds the programs in the manual's pages, and runs them on real ranks.

Each block of Python is a whole program. A block of text directly below it, or below one short line, is what it prints.
A comment such as `<!-- test: slow -->` in the line above it changes how it is tested:

    slow       it takes more than a second or two, and is left to the slow run
    raises     it ends in an error on 3 ranks, and the text below it has that error's first line
    differs    its figures depend on the number of ranks, as the page says. The text is that of 3 ranks
    own test   a test of its own runs it, since it needs a server, a launcher or a download
"""

import contextlib
import dataclasses
import io
import os
import re

import pytest
import torch
from torch import nn

from support.ranks import launch, run
from support.scripts import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
_HEADING_OR_PROGRAM = re.compile(
    r"^#+ (?P<heading>[^\n]+)"
    r"|^(?:<!-- test: (?P<marks>[^\n]*) -->\n)?```python\n(?P<code>(?:(?!```)[^\n]*\n)*)```\n"
    r"(?:\n(?:[^\n#`][^\n]{0,119}\n\n)?```text\n(?P<output>(?:(?!```)[^\n]*\n)*)```)?"
    r"|^```(?:[^\n]*\n)+?```",  # other blocks, in which a line may begin with #
    re.M,
)
_NUMBER = re.compile(r"(-?\d+\.\d+)")


@dataclasses.dataclass
class Program:
    code: str
    output: str | None
    marks: set[str]


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def _programs():
    """Key each by its page and heading, as in "how-to/metrics#torchmetrics". A second one there ends in "+"."""
    programs = {}
    for page in PAGES:
        title = str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/")
        for match in _HEADING_OR_PROGRAM.finditer(page.read_text()):
            if match["heading"]:
                name = f"{title}#{anchor(match['heading'])}"
            elif match["code"]:
                while name in programs:
                    name += "+"
                programs[name] = Program(match["code"], match["output"], set((match["marks"] or "").split(", ")))
    return programs


PROGRAMS = _programs()


def run_program(code, size, folder, may_raise=False):
    """Return, for each rank, what the program has printed and the states of its global modules."""

    def scenario(_):
        os.chdir(folder)
        torch.set_default_dtype(torch.float32)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "train.py", "exec"), names := {"__name__": "__main__"})
        states = {name: value.state_dict() for name, value in names.items() if isinstance(value, nn.Module)}
        whole = torch.utils._pytree.tree_map_only(torch.Tensor, _whole, states)
        return printed.getvalue(), whole

    folder.mkdir(exist_ok=True)
    return (launch if may_raise else run)(scenario, size)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_text(actual, expected):
    """Compare printed text. A decimal number may be off by one in its last digit, as rounding can make it."""
    ours, theirs = _NUMBER.split(actual.strip()), _NUMBER.split(expected.strip())
    assert ours[::2] == theirs[::2], f"{actual}\nis not\n{expected}"
    for our, their in zip(ours[1::2], theirs[1::2], strict=True):
        assert float(our) == pytest.approx(float(their), abs=1.5 * 0.1 ** len(their.partition(".")[2])), actual


def blocks_of(text):
    """List the fenced blocks of a page, as (language, content)."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def sides_of(diff):
    """Return the lines of a ```diff block before and after its change."""
    lines = diff.splitlines()
    return ["".join(f"{line[1:]}\n" for line in lines if not line.startswith(sign)) for sign in "+-"]


def patched(code, diff):
    """Apply a ```diff block, whose old lines must stand in the code exactly once."""
    before, after = sides_of(diff)
    assert f"\n{code}".count(f"\n{before}") == 1, f"{before}\nis not once in\n{code}"
    return f"\n{code}".replace(f"\n{before}", f"\n{after}")[1:]
