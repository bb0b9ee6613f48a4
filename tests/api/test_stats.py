"""`instep.stats` says where the time goes. The delays here are long, so that no test depends on speed."""

import dataclasses
import json
import time

import pytest
import torch

import instep
from support import platforms
from support.ranks import alone, assert_raised, data, error, launch, net, run, sgd

PAUSE_S, STEPS = 0.1, 6


@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
def test_the_late_rank_and_its_phase_are_named(transport, where):
    def scenario(job):
        def pause(place):
            if (place, job.rank) == (where, 1):
                platforms.dawdle(int(PAUSE_S * 1e3)) if platforms.current.entered else time.sleep(PAUSE_S)

        def loss_of(rank, step):
            pause("forward")
            output = model(data(rank, step))
            output.register_hook(lambda _: pause("backward"))
            return error(output)

        optimizer = sgd(model := job.replicate(net()))
        job.train(model, optimizer=optimizer)
        optimizer.register_step_post_hook(lambda *_: pause("optimizer"))
        instep.stats()
        job.train(model, loss_of, STEPS, optimizer)
        return instep.stats()

    found, *others = run(scenario, 3)
    assert others == [found] * 2
    assert (found.steps, found.straggler, found.late_in) == (STEPS, 1, where)
    assert getattr(found.ranks[1], where) >= 0.9 * STEPS * PAUSE_S
    assert min(found.ranks[0].waiting, found.ranks[2].waiting, found.late_by) >= 0.5 * STEPS * PAUSE_S
    assert "Rank 1 is late in" in str(found) and len(str(found).splitlines()) == 6
    assert json.loads(json.dumps(dataclasses.asdict(found)))["ranks"][2]["bytes_sent"] == STEPS * 24 * 8
    assert found.transport == {"cpu": {"shm": "shared memory", "group": "gloo"}[transport]}.get(
        platforms.current.name, platforms.current.backend.rpartition(":")[2]
    )


def test_it_covers_the_steps_since_its_last_call_however_many():
    def scenario(job):
        model, start = job.replicate(net()), instep.stats()
        began = time.perf_counter()
        job.train(model, steps=140 if platforms.current.name == "cpu" else 3)
        found, elapsed = instep.stats(), time.perf_counter() - began
        own = found.ranks[job.rank]
        total = own.forward + own.backward + own.waiting + own.transfer + own.optimizer
        return start.steps, found.steps, instep.stats().steps, total / elapsed

    for before, during, after, share in run(scenario):
        assert (before, after) == (0, 0) and during in (140, 3) and 0.5 < share < 2


def test_one_process_sends_nothing():
    def scenario(job):
        model = instep.replicate(net())
        error(model(data(0, 0))).backward()
        sgd(model).step()
        return instep.stats()

    found = alone(scenario)
    assert (found.steps, found.transport, found.straggler, found.ranks[0].bytes_sent) == (1, "none", None, 0)


def test_a_call_on_one_rank_is_an_error():
    def scenario(job):
        model = job.replicate(net())
        job.rank or instep.stats()
        job.train(model)

    assert_raised(launch(scenario), instep.MismatchError, "instep.stats after", "on every rank")


@pytest.mark.devices("cpu")
def test_the_profiler_shows_the_engines_phases(transport):
    def scenario(job):
        model = job.replicate(net())
        job.train(model, optimizer=(optimizer := instep.shard(sgd(model))))
        with torch.profiler.profile() as profile:
            job.train(model, steps=1, optimizer=optimizer)
        return {event.name.removeprefix("instep.") for event in profile.events() if event.name.startswith("instep.")}

    expected = {"backward", "wait_for_peers", "average", "send_weights", "wait"}
    assert run(scenario) == [expected | ({"launch_bucket"} if transport == "group" else set())] * 2
