"""The ranks start only once the command has loaded, so it imports nothing that only they need."""

import subprocess
import sys

SCRIPT = """
import sys, instep._cli.run
assert not {"instep._engine", "instep._checker.probe", "rich"} & sys.modules.keys()
instep.Batches
assert "instep._engine" in sys.modules and "rich" not in sys.modules
"""


def test_the_command_loads_no_engine_and_a_rank_no_progress_bar():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
