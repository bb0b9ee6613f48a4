"""The pages on the command line and on the environment name what the code has, and nothing else."""

import argparse
import re

import pytest

from instep._api.replicate_arguments import checked_on_drift, environment_allows_overlap
from instep._cli import arguments
from instep._transport.connect import chosen_transport
from instep._utils.launchers import current_launch
from support.scripts import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
# With these the command talks to its own processes.
INTERNAL = {"AT_START", "CHECK", "CHECK_LAUNCHED", "PREPARE", "PRETENDED_GPUS", "RUN", "SURVIVE"}


def table(page, heading):
    section = (ROOT / "docs/reference" / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")][2:]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_commands_options(command):
    commands = argparse.ArgumentParser().add_subparsers()
    parser = arguments._add_run_parser(commands, []) if command == "run" else arguments._add_check_parser(commands)
    options = {each.option_strings[0]: each for each in parser._actions if each.option_strings and each.dest != "help"}
    rows = {quoted(usage)[0].split()[0]: (usage, text) for usage, text in table("command-line.md", f"instep {command}")}
    assert rows.keys() == options.keys()
    for name, option in options.items():
        usage, text = rows[name]
        assert (" " in usage) == (option.nargs != 0), name
        assert set(option.choices or ()) <= set(quoted(text)), name
        in_help = re.search(r"\(default: (\w+)\)", option.help)
        if default := option.default or (in_help and in_help[1]):
            assert f"The default is {default}." in text.replace("`", ""), name


def test_insteps_own_variables_and_their_values(monkeypatch):
    values = {quoted(name)[0]: quoted(values) for name, values, _ in table("environment.md", "instep's own")}
    assert set(re.findall(r"INSTEP_\w+", SOURCE)) == values.keys() | {f"INSTEP_{name}" for name in INTERNAL}
    for value in values["INSTEP_TRANSPORT"]:
        monkeypatch.setenv("INSTEP_TRANSPORT", value)
        assert chosen_transport() == value
    for value in values["INSTEP_OVERLAP"]:
        monkeypatch.setenv("INSTEP_OVERLAP", value)
        assert environment_allows_overlap() == (value == "1")
    assert [checked_on_drift("", value) for value in values["INSTEP_ON_DRIFT"]] == values["INSTEP_ON_DRIFT"]


def test_each_launchers_variables_come_before_those_of_the_rows_below(monkeypatch):
    rows = [(quoted(rank)[0], quoted(size)[0]) for _, rank, size in table("environment.md", "Rank and world size")]
    for name in (name for row in rows for name in row):
        monkeypatch.delenv(name, raising=False)
    assert len(rows) == 5 and current_launch() is None
    for number, (rank, size) in enumerate(reversed(rows)):
        monkeypatch.setenv(rank, str(number))
        monkeypatch.setenv(size, str(number + 10))
        assert current_launch()[1:] == (number, number + 10)


def test_the_other_variables_are_in_the_source():
    names = [name for cell, _ in table("environment.md", "Addresses, devices and threads") for name in quoted(cell)]
    assert names and [name for name in names if f'"{name}"' not in SOURCE] == []
