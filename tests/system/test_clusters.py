"""Whole jobs under torchrun: two hosts, restarts, and no room in /dev/shm."""

import contextlib
import subprocess

import namespaces
import pytest
import torch

from support import scripts
from support.ranks import Job, alone, net


def reference(steps):
    def scenario(_):
        torch.set_default_dtype(torch.float32)
        return Job(None, 2).train(net(), steps=steps).state_dict()

    return alone(scenario)


def test_two_hosts_train_and_a_cut_link_is_explained(tmp_path):
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    source = """
        import os, torch, instep
        from support.ranks import Job, net
        job = Job(int(os.environ["RANK"]), 2)
        torch.manual_seed(job.rank)
        model = job.train(instep.replicate(net()), steps=6)
        torch.save(model.state_dict(), f"{job.rank}.pt")
        instep.replicate(net(), timeout=3)
        print("training", flush=True)
        job.train(model, steps=100_000)
    """
    script = scripts.write(tmp_path, source)
    with namespaces.Hosts() as hosts, contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(scripts.started(hosts.torchrun(host, script), cwd=tmp_path)) for host in range(2)]
        for node in nodes:
            scripts.read_until(node, "training")
        hosts.cut()
        for rank, node in enumerate(nodes):
            assert f"rank {1 - rank} did not arrive" in scripts.read_until(node, "instep.StallError")
            assert "gives no answer" in node.stdout.readline()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), reference(6))


@pytest.mark.parametrize("variables", [pytest.param(["NCCL_SOCKET_IFNAME=link"], marks=pytest.mark.slow), []])
def test_two_hosts_find_each_other_without_gloos_variable(variables, tmp_path):
    """Their names lead to loopback or nowhere, and the first host knows the store by a loopback address."""
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    source = """
        import os, instep
        from support.ranks import Job, net
        instep.verify(Job(int(os.environ["RANK"]), 2).train(instep.replicate(net())))
        print("trained", flush=True)
    """
    script = scripts.write(tmp_path, source)
    with namespaces.Hosts() as hosts, contextlib.ExitStack() as stack:
        masters = ["127.0.0.1", namespaces.ADDRESSES[0]]
        commands = [hosts.torchrun(host, script, variables=variables, master=masters[host]) for host in range(2)]
        for node in [stack.enter_context(scripts.started(command)) for command in commands]:
            scripts.read_until(node, "trained")


@pytest.mark.slow
def test_a_killed_job_resumes_and_ends_as_if_it_had_not_been(transport_of_a_script, tmp_path):
    source = """
        import os, signal, torch, instep
        from support.ranks import Job, net, sgd
        job = Job(int(os.environ["RANK"]), 2)
        torch.manual_seed(0)
        model = instep.replicate(net())
        optimizer, first = sgd(model), 0
        if os.path.exists("saved.pt"):
            weights, state, first = torch.load("saved.pt")
            model.load_state_dict(weights), optimizer.load_state_dict(state)
            print("resumed at", first, flush=True)
        for step in range(first, 12):
            if (job.rank, step, first) == (1, 7, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            job.train(model, None, 1, optimizer, step)
            if job.rank == 0 and step % 4 == 3:
                torch.save([model.state_dict(), optimizer.state_dict(), step + 1], "saved.pt")
        instep.verify(model)
    """
    output = scripts.finish([*scripts.torchrun(), "--max-restarts=1", scripts.write(tmp_path, source)], cwd=tmp_path)
    assert output.count("resumed at") == 2
    torch.testing.assert_close(torch.load(tmp_path / "saved.pt")[0], reference(12))


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param("mount -t tmpfs -o size=64k tmpfs /dev/shm", marks=pytest.mark.slow),
        "mount -t tmpfs -o size=8m tmpfs /dev/shm && fallocate -l 8m /dev/shm/full",
    ],
    ids=["tiny", "full"],
)
def test_no_room_in_dev_shm_falls_back_to_the_group(setup, tmp_path):
    inside = ["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]
    with contextlib.suppress(OSError):
        if subprocess.run([*inside, "true"], capture_output=True, timeout=20).returncode:
            pytest.skip("cannot make a mount namespace here")
    source = """
        import os, torch, instep
        from support.ranks import Job, net
        torch.manual_seed(0)
        model = Job(int(os.environ["RANK"]), 2).train(instep.replicate(net()))
        torch.save(model.state_dict(), os.environ["RANK"])
        assert set(os.listdir("/dev/shm")) <= {"full"}
    """
    script = scripts.write(tmp_path, source)
    output = scripts.finish([*inside, *scripts.torchrun(), script], cwd=tmp_path, INSTEP_TRANSPORT="shm")
    assert "No space left on device" in output and "The process group is used instead" in output
    torch.testing.assert_close(torch.load(tmp_path / "1"), reference(4))
