import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
os.environ.pop("INSTEP_TRANSPORT", None)
# Forked ranks cannot use CUDA, so only the scripts of test_devices.py get to see the GPUs.
os.environ.setdefault("GPUS_FOR_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(8)))))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import gc

import hypothesis
import pytest
import torch._dynamo  # noqa: F401 - optimizers import it; once here is quicker than once in each rank

import instep  # noqa: F401

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each forked rank's collector would walk, and so copy, all of torch


@pytest.fixture(params=["shm", "group"])
def transport(request, monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", request.param)
    return request.param


@pytest.fixture(params=[pytest.param("shm", marks=pytest.mark.slow), "group"])
def transport_of_a_script(request, monkeypatch):
    """Real interpreters start slowly, so the quick tests take one transport."""
    monkeypatch.setenv("INSTEP_TRANSPORT", request.param)


@pytest.fixture
def group_transport(monkeypatch):
    monkeypatch.setenv("INSTEP_TRANSPORT", "group")
