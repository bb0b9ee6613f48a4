"""The tests of DDP that come with torch pass on the drop-in."""

import sys
from pathlib import Path

import pytest

from support.scripts import finish

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_torchs_tests_of_ddp(transport):
    names = (HERE / "torch_tests.txt").read_text().split()
    output = finish([sys.executable, HERE / "torch_suite.py", "--engine=instep", *names], limit=380)
    assert f"{len(names)} passed, 0 failed" in output
