"""What a process makes of its launcher's variables, and which device it takes."""

import os
import random

import pytest

import instep
from instep._transport.devices import choose_devices
from instep._utils.launchers import current_launch, master_address, rank_and_world_size, temporary_environment

ALLOCATION = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "gpu[07-08]"}
BATCH_SCRIPT = {**ALLOCATION, "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = {**ALLOCATION, "SLURM_PROCID": "3", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "PMIX_RANK": "5"}


@pytest.fixture
def set_environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        (ALLOCATION, (0, 1)),
        (BATCH_SCRIPT, (0, 1)),
        ({**BATCH_SCRIPT, "SLURM_STEP_ID": "4294967290"}, (0, 1)),  # the shell of salloc
        ({**BATCH_SCRIPT, "SLURM_STEP_ID": "0"}, (0, 8)),
        (STEP, (3, 4)),
        ({**STEP, "RANK": "9", "WORLD_SIZE": "16"}, (9, 16)),  # srun starts torchrun
        ({**STEP, "RANK": "0", "WORLD_SIZE": "1"}, (0, 1)),
        (OPEN_MPI, (5, 6)),
        ({**STEP, **OPEN_MPI}, (5, 6)),  # mpirun starts its helpers with srun
        ({**BATCH_SCRIPT, "PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(set_environment, variables, expected):
    set_environment(variables)
    assert rank_and_world_size() == expected


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [({"PMIX_RANK": "1"}, "Set RANK and WORLD_SIZE"), ({**STEP, "SLURM_PROCID": "x"}, "SLURM_PROCID is 'x'")],
)
def test_variables_that_give_no_rank_are_refused(set_environment, variables, phrase):
    set_environment(variables)
    with pytest.raises(instep.InstepError, match=phrase):
        current_launch()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07,09-12],b", "gpu07"), ("rack[3-4]-gpu[010-020].lab", "rack3-gpu010.lab")],
)
def test_the_master_address_is_the_first_node_of_the_step(set_environment, nodes, first):
    set_environment({**STEP, "SLURM_STEP_NODELIST": nodes})
    assert master_address(current_launch())[0] == first


def test_the_users_address_comes_first_and_each_step_has_its_own_port(set_environment):
    def address(**variables):
        set_environment({**STEP, **variables})
        return master_address(current_launch())

    assert address(MASTER_ADDR="mine", MASTER_PORT="1234") == ("mine", 1234)
    assert address(MASTER_PORT="1234") == ("gpu07", 1234)
    assert address(SLURM_PROCID="0") == address()
    assert len({address(), address(SLURM_STEP_ID="1"), address(SLURM_JOB_ID="78")}) == 3
    assert address(**OPEN_MPI, SLURM_STEP_NODELIST="gpu08")[0] == "gpu07"


def test_a_heterogeneous_step_uses_the_first_node_of_its_first_component(set_environment):
    components = {"SLURM_JOB_NODELIST_HET_GROUP_0": "n[09-11]", "SLURM_JOB_NODELIST_HET_GROUP_1": "a,n[01-02]"}
    for nodes, first in (("a,n[01-02,09-11]", "n09"), ("n[02,10-11]", "n10"), ("n[01-02]", "n01")):
        set_environment({**STEP, **components, "SLURM_HET_SIZE": "2", "SLURM_STEP_NODELIST": nodes})
        assert master_address(current_launch())[0] == first


def test_all_ranks_of_one_mpirun_have_one_port_whatever_step_their_helpers_are_in(set_environment):
    def address(**variables):
        set_environment({**BATCH_SCRIPT, **OPEN_MPI, **variables})
        return master_address(current_launch())

    helpers = {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NODELIST": "gpu08"}
    assert address(PMIX_NAMESPACE="12") == address(PMIX_NAMESPACE="12", **helpers) != address(PMIX_NAMESPACE="13")


def test_temporary_variables_are_restored(set_environment):
    set_environment({"A": "1"})
    with pytest.raises(KeyError), temporary_environment({"A": "2", "B": "3"}):
        assert os.environ == {"A": "2", "B": "3"}
        raise KeyError
    assert os.environ == {"A": "1"}


def rank_reports(hosts, current=None, local_ranks=None):
    """Build what each rank reports about itself for the choice of devices."""
    columns = zip(hosts, current or [0] * len(hosts), local_ranks or [None] * len(hosts), strict=True)
    return [{"host": host, "current": index, "local_rank": local_rank} for host, index, local_rank in columns]


def test_device_0_is_a_choice_where_another_rank_of_the_host_chose_another():
    assert choose_devices(rank_reports("aabb", [1, 0, 0, 0])) == [1, 0, 0, 1]
    assert choose_devices(rank_reports("aa", local_ranks=["1", "0"])) == [1, 0]


def test_the_ranks_of_a_host_get_its_devices_one_each_in_any_order_of_hosts():
    for seed in range(20):
        hosts = random.Random(seed).choices("abc", k=12)
        indices = choose_devices(rank_reports(hosts))
        for host in set(hosts):
            taken = [index for own, index in zip(hosts, indices, strict=True) if own == host]
            assert taken == list(range(len(taken)))
