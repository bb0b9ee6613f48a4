"""The GPU suite's order, time limit, report and status, on made-up tests that need no GPU."""

import re
import time

import psutil
import pytest

from support import scripts
from support.gpu_suite import host, order, report, workers


@pytest.fixture
def run_suite(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(order, "FEATURES", {})
    (tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")

    def run(source, count=1, is_time_up=lambda: False):
        scripts.write(tmp_path / "tests", source, "test_made_up.py")
        started_at, folder = time.time(), tmp_path / "out"
        result = report.Report(folder, started_at, workers.run([], folder, count, is_time_up, cwd=tmp_path))
        return result.status, result.text({})

    return run


def test_each_test_runs_once_and_a_resume_runs_only_what_has_not_passed(run_suite, tmp_path):
    source = """
        import os, pytest
        @pytest.mark.parametrize("name", "abcdef")
        def test_one(name, record_property):
            print(name, end="", file=open("ran", "a"), flush=True)
            record_property("A figure", 7)
            if name == "c" and not os.path.exists("library"):
                pytest.skip("it needs a library")
        @pytest.mark.slow
        def test_slow():
            assert False
    """
    status, text = run_suite(source, count=2)
    assert sorted((tmp_path / "ran").read_text()) == list("abcdef")
    assert status == 3 and "skipped: tests/test_made_up.py::test_one[c] (it needs a library)" in text

    (tmp_path / "library").touch()
    report.forget_all_but_passes(tmp_path / "out")
    status, text = run_suite(source)
    assert (tmp_path / "ran").read_text()[6:] == "c"
    assert status == 0 and "| tests | 6 passed |" in text and "| A figure | 7 |" in text and "Did not run" not in text


def test_at_the_time_limit_all_processes_end_and_the_rest_is_listed(run_suite, tmp_path):
    source = """
        import os, subprocess
        def test_first(): pass
        def test_hangs():
            rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.symlink(str(rank.pid), "rank")
            rank.wait()
        def test_last(): pass
    """
    status, text = run_suite(source, is_time_up=(tmp_path / "rank").is_symlink)
    assert status == 3 and "| Did not run | 1 cut off, 1 not started |" in text
    assert (
        "cut off: tests/test_made_up.py::test_hangs" in text and "not started: tests/test_made_up.py::test_last" in text
    )

    def has_ended():
        try:
            return psutil.Process(int(str((tmp_path / "rank").readlink()))).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    scripts.eventually(has_ended)


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("def test_one(): assert 1 + 1 == 3", "assert (1 + 1) == 3"),
        ("import a_missing_library", "No module named 'a_missing_library'"),
        ("import os\ndef test_one(): os._exit(70)", "crashed: the worker of"),
    ],
)
def test_a_failure_an_import_error_and_a_crash_are_shown(run_suite, source, phrase):
    status, text = run_suite(source)
    assert status == 1 and phrase in text, text


def test_a_run_without_tests_without_a_feature_or_without_nccl_is_incomplete(run_suite, tmp_path):
    assert report.Report(tmp_path / "out", 0).status == 3
    assert run_suite("def test_one(): pass")[0] == 0
    assert report.Report(tmp_path / "out", 0, gaps=["NCCL"]).status == 3
    lacking = report.Report(tmp_path / "out", 0, expected=["bitwise"])
    assert lacking.status == 3 and "no test of bitwise" in lacking.text({})


def test_the_features_come_first_and_then_the_files_take_turns():
    graphs = f"tests/{order.FEATURES['CUDA graphs']}"
    parts = [f"tests/{order.FEATURES['bitwise']}[{size}]" for size in (2, 3, 4)]
    own = [f"tests/gpu/test_costs.py::test_{name}" for name in "ab"]
    assert order.ordered([graphs, *parts, *own]) == [parts[0], graphs, own[0], parts[1], own[1], parts[2]]


def test_the_features_tests_exist():
    for start in order.FEATURES.values():
        file, name = re.match(r"(.*)::(\w+)", start).groups()
        assert "*" in file or re.search(rf"^def {name}", (workers.TESTS / file).read_text(), re.M), start


@pytest.mark.parametrize(("cores", "gigabytes", "expected"), [(16, 78, 12), (96, 139, 12), (16, 22, 3), (1, 4, 1)])
def test_the_number_of_workers_follows_cores_and_memory(cores, gigabytes, expected):
    assert host.workers_for(cores, gigabytes << 30) == expected
