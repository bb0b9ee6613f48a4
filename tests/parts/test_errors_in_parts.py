"""An exception in one part is raised on all ranks, and a wrong function or argument is refused."""

import errno
import pickle
import sys

import pytest
import torch
from torch import nn

import instep
from support.in_parts import batches_of, first_batch_of
from support.ranks import assert_matches_one_process, assert_raised, data, error, launch, net, run, sgd


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("part", [0, 1, 3])
def test_an_exception_in_one_part_is_raised_on_all_and_they_go_on(where, part, transport):
    class OddError(KeyError):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(*_):
        raise OddError("too ", "odd")

    def scenario(job):
        model, caught = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1))), []
        optimizer = sgd(model)
        for index, batch in enumerate(batches_of(job, rows=49)):

            def loss_of(x):
                loss = error(model(x))
                if index in (2, 4) and batch.part == part % batch.size:
                    fail() if where == "forward" else loss.register_hook(fail)
                return loss

            optimizer.zero_grad()
            try:
                fail() if job.is_reference and index in (2, 4) else batch.backward(loss_of)
            except OddError as raised:
                caught.append("too odd" in str(raised))
                assert type(raised) is OddError or pickle.loads(pickle.dumps(raised)).recoverable
                continue
            optimizer.step()
        return model.state_dict(), caught

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
def test_errors_with_constructors_of_their_own_and_an_error_in_count_have_their_class_on_all_ranks(tmp_path):
    def scenario(job):
        batch = first_batch_of(job)
        with pytest.raises(FileNotFoundError) as missing:
            batch.map(lambda _: (tmp_path / "none").read_text() if batch.part == 3 else 0)
        assert (missing.value.errno, missing.value.filename) == (errno.ENOENT, str(tmp_path / "none"))
        with pytest.raises(UnicodeDecodeError, match="invalid start byte"):
            batch.map(lambda _: (b"\xff" if batch.part == 3 else b"").decode())
        if sys.version_info >= (3, 11):

            def fail_twice(_):
                if batch.part == 3:
                    raise ExceptionGroup("both", [KeyError("key"), ExceptionGroup("inner", [OSError(5, "disk")])])  # noqa: F821

            with pytest.raises(ExceptionGroup, match="both") as group:  # noqa: F821
                batch.map(fail_twice)
            assert (
                group.value.subgroup(KeyError) and group.value.subgroup(OSError) and not group.value.subgroup(TypeError)
            )
        counted = first_batch_of(job, count=lambda x: len(x) / job.rank)
        for use in (lambda: counted.count, lambda: counted.map(len)):
            with pytest.raises(ZeroDivisionError):
                use()
        return batch.map(len)

    assert run(scenario, 3) == [[3] * 4] * 3


@pytest.mark.devices("cpu")
def test_the_first_part_that_fails_decides_the_class_on_all_ranks():
    def scenario(job):
        with pytest.raises(ZeroDivisionError):
            first_batch_of(job).map(lambda x: 1 / 0 if job.rank == 1 else [][0] if job.rank else x)

    run(scenario, 3)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda batch: batch.backward(lambda x: x.sum(), reduction="none"), "reduction is 'none'"),
        (lambda batch: batch.backward(torch.zeros(())), "got a Tensor"),
        (lambda batch: batch.backward(lambda x: 0.5), "returned a float"),
        (lambda batch: batch.backward(lambda x: x), "with shape [3, 3]"),
        (lambda batch: batch.map(lambda x: object()), "cannot send a object"),
        (lambda batch: batch.map(lambda x: {"y": x[:, : 1 + batch.part]}), "at ['y']: their rows have the shapes [1]"),
        (lambda batch: batch.map(lambda x: x if batch.part else [x]), "one is a list, and another a tensor"),
        (lambda batch: batch.map(lambda x: batch.map(len)), "runs inside one of another batch's parts"),
        (list, "loss = batch.backward(lambda x, y:"),
        (lambda batch: batch.zip([1]), "batch.zip got a list"),
        (lambda batch: instep.Batches(range(4), 2, check_purity="no"), "check_purity is a str"),
        (lambda batch: batch.rows, "outside the batch's parts"),
        (lambda batch: instep.Batches(range(4), 2, device="nowhere"), "names no device"),
    ],
)
def test_bad_functions_and_arguments(call, phrase):
    assert_raised(launch(lambda job: call(first_batch_of(job))), instep.InstepError, phrase)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("parts", "calls_the_wrapper"), [(None, True), (2, True), (2, False)])
def test_a_model_in_stock_ddp_is_refused(parts, calls_the_wrapper):
    def scenario(job):
        wrapper = torch.nn.parallel.DistributedDataParallel(net())
        call = wrapper if calls_the_wrapper else wrapper.module
        next(iter(instep.Batches(data(0, 0), 4, parts=parts))).backward(lambda x: error(call(x)))

    assert_raised(launch(scenario), instep.InstepError, "in torch's own DistributedDataParallel", "instep.replicate")
