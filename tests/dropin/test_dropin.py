"""The drop-in class: stock DDP's interface over instep's engine."""

import contextlib
import copy
import inspect
import io
import logging
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as Stock

import instep
from instep import DistributedDataParallel as DropIn
from support.dropin import assert_like_stock, wrapped
from support.ranks import (
    alone,
    assert_matches_one_process,
    assert_raised,
    assert_same_bits,
    data,
    error,
    grads,
    launch,
    like_one_process,
    net,
    run,
    sgd,
)


def test_takes_the_stock_arguments_and_has_its_public_names():
    ours, stock = (list(inspect.signature(kind).parameters) for kind in (DropIn, Stock))
    assert ours[: len(stock)] == stock

    def scenario(job):
        ours, stock = DropIn(net()), Stock(net())
        assert isinstance(ours, Stock) and list(ours.state_dict()) == list(stock.state_dict())
        return [name for name in dir(stock) if not name.startswith("_") and not hasattr(ours, name)]

    assert run(scenario) == [[], []]


@like_one_process
def test_a_backward_may_be_finalised_by_hand(job):
    model = net()
    wrapped, optimizer = model if job.is_reference else DropIn(model, lazy_bucket_allocation=True), sgd(model)
    if not job.is_reference:
        with pytest.raises(RuntimeError, match="require_manual_backward_finalization"):
            wrapped.finalize_backward()
        wrapped.require_manual_backward_finalization = True
        optimizer.register_step_pre_hook(lambda *_: wrapped.finalize_backward())
        assert wrapped.should_finalize_after_backward
    job.train(wrapped, optimizer=optimizer)
    return model


@like_one_process
def test_trains_through_the_wrapper_its_module_and_its_attributes(job):
    model = net()
    model.generate = model[2].forward
    ddp = wrapped(job, model, find_unused_parameters=True, static_graph=True, gradient_as_bucket_view=True)
    job.train(ddp)
    job.train(ddp, lambda r, i: error(model[0](data(r, i))))
    job.train(ddp, lambda r, i: error(ddp.generate(data(r, i))))
    return model


def test_the_forward_decides_whether_its_backward_syncs():
    def scenario(job, kind):
        ddp, seen = wrapped(job, net(), kind), []
        with ddp.no_sync():
            loss = error(ddp(data(job.rank, 0)))
        loss.backward()
        seen.append(copy.deepcopy(grads(ddp)))
        loss = error(ddp(data(job.rank, 1)))
        with ddp.no_sync():
            loss.backward()
        return [*seen, grads(ddp)]

    first, second = assert_like_stock(scenario)
    assert not torch.equal(first[0]["module.0.weight"], second[0]["module.0.weight"])
    assert_same_bits(first[1], second[1])


def test_ignored_parameters_and_buffers_stay_local():
    def scenario(job, kind):
        model = nn.Sequential(net(), nn.BatchNorm1d(3))
        kind._set_params_and_buffers_to_ignore_for_model(model, ["0.0.bias", "1.running_mean"])
        job.train(wrapped(job, model, kind))
        return dict(model.named_parameters()), model[1].running_mean

    first, second = assert_like_stock(scenario)
    assert not torch.equal(first[0]["0.0.bias"], second[0]["0.0.bias"])


@like_one_process
def test_copies_and_pickles_train_on(job):
    ddp = job.train(wrapped(job, net()))
    if job.rank == 0:
        copy.deepcopy(ddp)  # an EMA on one rank must not wait for the others
    ddp = job.train(pickle.loads(pickle.dumps(job.train(copy.deepcopy(ddp)))))
    return getattr(ddp, "module", ddp)


@pytest.mark.parametrize(
    ("mistake", "kind", "phrase"),
    [
        (lambda: DropIn(net(), device_ids=[0, 1]), ValueError, "single element"),
        (lambda: DropIn(net(), device_ids=[0]), ValueError, "device_ids and output_device"),
        (lambda: DropIn(net().requires_grad_(False)), RuntimeError, "not needed"),
        (lambda: DropIn(net(), mixed_precision=object()), instep.InstepError, "mixed_precision"),
        (lambda: DropIn(net())._register_fused_optim(torch.optim.SGD), instep.InstepError, "_register_fused_optim"),
        (lambda: DropIn(net()).register_comm_hook(None, 3), TypeError, "callable"),
        (lambda: DropIn(net()).missing, AttributeError, "missing"),
    ],
)
def test_refuses_by_name(mistake, kind, phrase):
    assert_raised(launch(lambda job: mistake()), kind, phrase)


@pytest.mark.parametrize(("variable", "argument"), [("", None), ("warn", None), ("raise", "warn"), ("loudly", None)])
def test_drift_raises_unless_the_script_or_its_environment_says_otherwise(variable, argument, monkeypatch):
    def scenario(job):
        ddp = DropIn(net(), on_drift=argument)
        ddp.module[0].bias.data += job.rank
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.train(ddp, steps=20)
        return ["drifted apart" in str(each.message) for each in caught if each.category is instep.InstepWarning]

    monkeypatch.setenv("INSTEP_ON_DRIFT", variable)
    if "warn" in (variable, argument):
        assert run(scenario) == [[True]] * 2
    else:
        assert_raised(launch(scenario), instep.InstepError, "INSTEP_ON_DRIFT is" if variable else "drifted apart")


def test_a_plain_checkpoint_that_stock_would_pass_over_is_loaded():
    def scenario(job):
        ddp, plain = DropIn(net()), net().state_dict()
        ddp.load_state_dict({"module.0.bias": plain["0.bias"], "other": plain["0.bias"]}, strict=False)
        ddp.load_state_dict(plain, strict=False)
        assert_same_bits(ddp.module.state_dict(), plain)

    run(scenario)


@pytest.mark.parametrize("patched", [True, False])
def test_under_the_patch_a_backward_that_stock_left_local_is_logged_once(patched):
    def scenario(job):
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("instep").addHandler(handler)
        with instep.patch() if patched else contextlib.nullcontext():
            ddp = job.train(DropIn(net()))
            with ddp.no_sync():
                ddp.zero_grad()
                error(ddp.module(data(job.rank, 0))).backward()
            local, count = ddp.module[0].bias.grad.clone(), len(records)
            for step in range(2):
                error(ddp.module(data(job.rank, step))).backward()
        return local, count, [record.getMessage() for record in records]

    (first, count, messages), (second, *_) = run(scenario)
    assert not torch.equal(first, second) and count == 0 and len(messages) == patched
    assert all("test_dropin.py:" in text and "no_sync" in text for text in messages)


@pytest.mark.parametrize("kinds", [(Stock, DropIn), (DropIn, Stock)])
@pytest.mark.parametrize("distributed", [False, True])
def test_checkpoints_pass_both_ways(kinds, distributed, tmp_path):
    def scenario(job):
        first = wrapped(job, net(), kinds[0])
        optimizer = sgd(first)
        job.train(first, optimizer=optimizer)
        if job.is_reference:
            return job.train(first, optimizer=optimizer, first=4)
        second = kinds[1](net())
        resumed = sgd(second)
        if distributed:
            dcp.save(dict(zip("mo", get_state_dict(first, optimizer), strict=True)), checkpoint_id=tmp_path)
            state = dict(zip("mo", get_state_dict(second, resumed), strict=True))
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(second, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        else:
            torch.save([first.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            for owner, state in zip((second, resumed), torch.load(io.BytesIO(file.getvalue())), strict=True):
                owner.load_state_dict(state)
        return job.train(second, optimizer=resumed, first=4).module

    *results, expected = run(scenario, reference=True)
    torch.testing.assert_close(results, [expected] * 2)


@pytest.mark.parametrize("compiles_wrapper", [True, False])
@pytest.mark.quick(1)
def test_compile_splits_the_graph_at_bucket_borders(group_transport, compiles_wrapper):
    def scenario(job):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        model = nn.Sequential(nn.Linear(3, 400), *(nn.Linear(400, 400) for _ in range(3)))
        if job.is_reference:
            return 0, dict(job.train(model).named_parameters())
        if compiles_wrapper:
            job.train(torch.compile(DropIn(model, bucket_cap_mb=1), backend=backend))
        else:
            job.train(DropIn(torch.compile(model, backend=backend), bucket_cap_mb=1))
        return len(graphs), dict(model.named_parameters())

    (graphs, weights), _, (_, expected) = run(scenario, reference=True)
    assert graphs >= 3
    torch.testing.assert_close(weights, expected)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [DropIn, instep.replicate])
def test_a_graph_that_dynamo_cannot_cut_is_compiled_whole(wrap, group_transport):
    class Block(nn.Sequential):
        def forward(self, x):
            rows, length, width = x.shape
            scale, hidden = width * 2, self[0](x).reshape(rows * length, 1100)
            half = length // 2
            return self[3](self[2](self[1](hidden).tanh()).tanh()).view(rows, length, width)[:, :half] / scale

    def scenario(job):
        block = Block(*(nn.Linear(a, b) for a, b in [(4, 1100), (1100, 1100), (1100, 1100), (1100, 4)]))
        model = call = nn.Sequential(nn.Linear(4, 4), block)
        if not job.is_reference:
            call = wrap(model, bucket_cap_mb=4)
            block.compile(dynamic=True)
        return job.train(model, lambda rank, step: error(call(data(rank, step, 3, 6 + step, 4))), steps=2)

    assert_matches_one_process(scenario, tolerance=1e-8)


def test_patch_reaches_imported_names_and_subclasses_and_is_undone():
    stock = [Stock]

    class Mine(Stock):
        pass

    def scenario(job):
        with instep.patch():
            assert Stock is nn.parallel.DistributedDataParallel is DropIn and issubclass(Mine, DropIn)
            instep.patch().undo()
            assert Stock is DropIn, "the outer patch still holds"
        assert Stock is nn.parallel.DistributedDataParallel is stock[0] and not issubclass(Mine, DropIn)
        return DropIn is instep.DistributedDataParallel

    assert alone(scenario)
