"""Each fix on the page of sharp edges prints what the page says. test_programs.py runs the mistakes."""

import re

import pytest

from support.manual import anchor, assert_same_text, blocks_of, patched, run_program
from support.scripts import ROOT

_, *SECTIONS = re.split("^## ", (ROOT / "docs/concepts/sharp-edges.md").read_text(), flags=re.M)
EDGES = {anchor(section.partition("\n")[0]): blocks_of(section) for section in SECTIONS if "```" in section}


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", EDGES)
def test_a_fix(name, size, tmp_path):
    assert [language for language, _ in EDGES[name]] == ["python", "text", "diff", "text"]
    code, wrong, fix, right = (content for _, content in EDGES[name])
    assert right != wrong
    assert_same_text(run_program(patched(code, fix), size, tmp_path)[0][0], right)
    if beside_one_process := re.match(r"in parts (\S+), at once (\S+)", right):
        assert beside_one_process[1] == beside_one_process[2]
