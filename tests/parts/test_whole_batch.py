"""`batch.backward` and `batch.map` give every rank what one process gets, also when a rank has no part."""

import collections
import contextlib
import errno
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import instep
from instep._engine.group import ReplicaGroup
from support import platforms
from support.in_parts import batches_of, like_plain_pytorch, on_both_transports
from support.ranks import alone, assert_matches_one_process, assert_raised, data, error, grads, launch, net, run, sgd

Pair = collections.namedtuple("Pair", ["first", "second"])


def trained(job, step, model=None, optimizer=None, **options):
    model = job.replicate(net()) if model is None else model
    optimizer, results = optimizer or sgd(model), []
    for batch in batches_of(job, **options):
        optimizer.zero_grad()
        results.append(step(model, batch))
        optimizer.step()
    return [list(model.parameters()), results]


@like_plain_pytorch
def test_the_gradient_and_the_loss_are_the_whole_batchs(job):
    def step(model, batch):
        if job.is_reference:
            (loss := error(model(batch.whole))).backward()
        else:
            loss = batch.backward(lambda x: error(model(x)))
            assert not loss.requires_grad
        return loss

    return trained(job, step)


@like_plain_pytorch
def test_a_sum_with_outputs(job):
    def step(model, batch):
        def summed(x):
            return (output := model(x)).square().sum() / 9, {"output": output, "rows": list(x)}

        loss, more = summed(batch.whole) if job.is_reference else batch.backward(summed, reduction="sum")
        loss.backward() if job.is_reference else None
        assert job.is_reference or not more["output"].requires_grad
        return loss, more

    return trained(job, step)


@like_plain_pytorch
def test_parts_that_are_left_out_or_reach_other_models(job):
    heads = nn.ModuleList(job.replicate(net()) for _ in range(3))

    def step(_, batch):
        loss = batch.backward(lambda x: None if (kind := int(100 * x[0, 0].abs()) % 4) == 3 else error(heads[kind](x)))
        seen = {name: gradient.clone() for name, gradient in grads(heads).items() if gradient is not None}
        nn.utils.clip_grad_norm_(heads.parameters(), 0.1)
        return loss, seen

    return trained(job, step, heads, rows=73, parts=6)


@like_plain_pytorch
def test_a_count_with_parts_that_have_no_tokens(job):
    def step(model, batch):
        def mean(x):
            return model(x)[x > 2].square().sum() / (x > 2).sum()

        if not job.is_reference:
            return batch.backward(mean)
        (loss := mean(batch.whole)).backward()
        return loss

    return trained(job, step, rows=36, parts=12, count=lambda x: (x > 2).sum())


@like_plain_pytorch
def test_inputs_that_come_from_a_generator(job):
    def step(model, batch):
        inputs = model[2].parameters()
        batch.backward(lambda x: error(model(x)), inputs=list(inputs) if job.is_reference else inputs)
        return [each.grad is None for each in model.parameters()]

    return trained(job, step)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("is_passed", [True, False])
def test_a_loss_scaler_on_a_rank_that_has_never_had_a_part(is_passed, transport):
    def scenario(job):
        model, scaler = job.replicate(net()), torch.amp.GradScaler(torch.get_default_device().type, growth_interval=1)
        optimizer, losses = sgd(model), []
        for batch in batches_of(job, parts=2):
            optimizer.zero_grad()
            if is_passed and not job.is_reference:
                losses.append(batch.backward(lambda x: error(model(x)), scaler=scaler))
            else:
                losses.append(batch.backward(lambda x: scaler.scale(error(model(x)))) / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        return [list(model.parameters()), losses, scaler.get_scale()]

    assert_matches_one_process(scenario, 3)


@pytest.mark.parametrize("syncs", [True, False])
def test_accumulation_over_batches_under_a_sharded_optimizer(syncs, transport):
    def scenario(job):
        model = job.replicate(net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        optimizer = optimizer if job.is_reference else instep.shard(optimizer)
        for index, batch in enumerate(batches_of(job, rows=37)):
            with contextlib.nullcontext() if syncs else job.no_sync():
                batch.backward(lambda x: error(model(x)))
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
def test_a_compiled_function(group_transport):
    def scenario(job):
        model, graphs = job.replicate(nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2))), []

        def compiled(function):
            backend = torch._dynamo.lookup_backend("aot_eager")
            return torch.compile(function, backend=lambda *graph: graphs.append(None) or backend(*graph))

        loss_of = compiled(lambda x: error(model(x[:, None])))

        def step(_, batch):
            batch.backward(loss_of)
            assert graphs or not job.rank

        trained(job, step, model)
        return model.state_dict()

    assert_matches_one_process(scenario)


@pytest.mark.devices("cpu")
def test_the_whole_call_may_stand_under_autocast():
    def scenario(job):
        model = job.replicate(net().float())
        for batch in batches_of(job, rows=12):
            with torch.autocast("cpu"):
                inside = batch.backward(lambda x: model(x.float()).mean())
            under, _ = {name: gradient.clone() for name, gradient in grads(model).items()}, model.zero_grad()
            batch.backward(torch.autocast("cpu")(lambda x: model(x.float()).mean()))
        torch.testing.assert_close(under, grads(model), rtol=0, atol=0)
        return inside.dtype

    assert run(scenario) == [torch.bfloat16] * 2


def test_the_last_part_overlaps_with_the_sync(group_transport):
    def scenario(job):
        model = instep.replicate(nn.Sequential(*(nn.Linear(3, 3) for _ in range(8))), bucket_cap_mb=1e-4)
        trained(job, lambda _, batch: batch.backward(lambda x: error(model(x))), model, rows=120)
        own = instep.stats().ranks[job.rank]
        return own.overlapped, own.bytes_sent / sum(each.nbytes for each in model.parameters())

    assert all(overlapped > 0.5 and models_sent == 10 for overlapped, models_sent in run(scenario))


@pytest.mark.devices("sim", "cuda")
def test_the_host_does_not_wait_for_the_device():
    def scenario(job):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model.register_buffer("seen", torch.zeros(()))
        optimizer = sgd(instep.replicate(model, buffers={"seen": "sum"}))

        def loss_of(x):
            model.seen += len(x)
            return error(output := model(x)), output

        for batch in batches_of(job, rows=160, size=8, parts=2):
            with platforms.current.counting_host_waits() as waits:
                optimizer.zero_grad()
                batch.backward(loss_of)
                batch.map(model).square().mean().backward()
                optimizer.step()
            assert batch.index < 10 or not waits

    run(scenario, 3)


@on_both_transports
def test_what_map_joins(transport, size):
    def of_part(x):
        words = [f"{value:.3f}" for value in x[:, 0].tolist()]
        return {
            "pair": Pair(x.bfloat16(), x[:, :0].long()),
            "best": x.max(1),
            "words": words,
            "ragged": [row[: 1 + (row[0] > 1)] for row in x],
            "array": x.cpu().numpy(),
            "nothing": None,
        }

    def scenario(job):
        for batch, plain in zip(batches_of(job), batches_of(type(job)(None, 1)), strict=True):
            whole, expected = batch.map(of_part), of_part(plain.whole)
            assert list(map(type, whole.values())) == list(map(type, expected.values()))
            assert whole.pop("words") == expected.pop("words")
            torch.testing.assert_close(whole, expected, rtol=0, atol=0)
            lengths, sums, names = batch.map(lambda x: (len(x), x.sum(), f"part {batch.part}"))
            assert lengths == list(map(len, plain.parts)) and names == [f"part {n}" for n in range(len(lengths))]
            torch.testing.assert_close(sums, torch.stack([part.sum() for part in plain.parts]))
            assert batch.map(lambda x: None) is None
            assert batch.map(lambda x: [batch.part] if batch.part % 2 else None) == ([1, 3] if batch.size > 1 else None)
            assert all(batch.map(lambda x: torch.equal(plain.whole[batch.rows], x)))

    run(scenario, size)


@pytest.mark.devices("cpu")
def test_a_part_that_is_no_tuple_is_one_argument_and_the_dataset_is_kept():
    def scenario(_):
        rows = [{"x": np.float32(number), "name": str(number)} for number in range(5)]
        batches = instep.Batches(rows, 5, parts=3, device="cpu")
        assert batches.dataset is rows
        return [batch.map(lambda part: part) for batch in batches]

    for (whole,) in run(scenario):
        assert whole["x"].tolist() == list(range(5)) and whole["name"] == list("01234")


@like_plain_pytorch
def test_a_contrastive_loss_with_a_temperature_and_an_output_that_it_does_not_use(job):
    model = job.replicate(nn.ModuleDict({"encoder": net(), "unused": net(), "scale": nn.Linear(1, 1)}))

    def step(_, batch):
        def both(x):
            return model["encoder"](x), model["unused"](x)

        features, _ = both(batch.whole) if job.is_reference else batch.map(both)
        F.cross_entropy(features @ features.flip(1).T * model["scale"].bias, torch.arange(batch.size)).backward()
        return [each.grad is None for each in model.parameters()]

    return trained(job, step, model)


@like_plain_pytorch
def test_the_result_of_one_map_in_the_parts_of_the_next(job):
    def step(model, batch):
        centre = batch.map(model[0]).mean(0)
        error(batch.map(lambda x: model[2](x * centre))).backward()

    return trained(job, step)


@like_plain_pytorch
def test_inputs_and_a_retained_graph_through_map(job):
    def step(model, batch):
        loss = error(model[2](batch.map(model[0])))
        loss.backward(inputs=[model[2].weight], retain_graph=True)
        loss.square().backward(inputs=[model[0].weight])

    return trained(job, step)


@like_plain_pytorch
def test_rollouts_with_advantages_over_the_whole_batch(job):
    def step(model, batch):
        with torch.no_grad():
            rewards = batch.map(lambda x: model(x)[:, 0])
        advantages = rewards - rewards.mean() + 0.1
        if job.is_reference:
            (advantages * model(batch.whole)[:, 1]).mean().backward()
        else:
            batch.backward(lambda x: (advantages[batch.rows] * model(x)[:, 1]).mean())

    return trained(job, step)


@like_plain_pytorch
def test_a_model_on_another_process_group_with_the_same_ranks(job):
    first = job.replicate(nn.Linear(3, 3))
    second = job.replicate(nn.Linear(3, 3), **({} if job.is_reference else {"process_group": dist.new_group()}))
    model = nn.Sequential(first, second)
    return trained(job, lambda _, batch: (batch.backward(lambda x: error(model(x))), second.bias.grad + 0), model)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("part", [0, 1, 3])
def test_an_exception_in_one_part_is_raised_on_all_and_they_go_on(where, part, transport):
    class OddError(KeyError):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(*_):
        raise OddError("too ", "odd")

    def scenario(job):
        model, heard = job.replicate(nn.Sequential(nn.Linear(3, 3), nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1))), []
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
                heard.append("too odd" in str(raised))
                assert type(raised) is OddError or pickle.loads(pickle.dumps(raised)).recoverable
                continue
            optimizer.step()
        return model.state_dict(), heard

    assert_matches_one_process(scenario, 3)


@pytest.mark.devices("cpu")
def test_errors_with_constructors_of_their_own_and_an_error_in_count_have_their_class_on_all_ranks(tmp_path):
    def scenario(job):
        batch = next(iter(batches_of(job)))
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
        counted = next(iter(batches_of(job, count=lambda x: len(x) / job.rank)))
        for use in (lambda: counted.count, lambda: counted.map(len)):
            with pytest.raises(ZeroDivisionError):
                use()
        return batch.map(len)

    assert run(scenario, 3) == [[3] * 4] * 3


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("is_stream", [False, True])
def test_only_columns_are_unpacked_into_arguments(is_stream):
    pairs = [("ab", 1), ("cd", 2)]
    cases = [
        (["ab", "cd"], None, [(["ab"],), (["cd"],)]),
        ([b"ab", b"cd"], None, [([b"ab"],), ([b"cd"],)]),
        (["ab", "cd"], lambda texts: [text.upper() for text in texts], [(["AB"],), (["CD"],)]),
        (["ab", "cd"], lambda texts: (texts, len(texts)), [(["ab"], 1), (["cd"], 1)]),
        ([{"x": 1}, {"x": 2}], lambda rows: [rows[0]["x"], 0], [(1, 0), (2, 0)]),
        (pairs, list, [([pair],) for pair in pairs]),
        ([("ab", "x"), ("cd", "y")], None, [(("ab",), ("x",)), (("cd",), ("y",))]),
    ]

    def scenario(_):
        for samples, collate, expected in cases:
            source = (lambda index, count: iter(samples[index::count])) if is_stream else samples
            (batch,) = instep.Batches(source, 2, parts=2, collate_fn=collate)
            assert batch.map(lambda *arguments: [arguments]) == expected

    run(scenario)


@pytest.mark.devices("cpu")
def test_a_steady_step_exchanges_headers_twice(transport):
    def scenario(job):
        model, exchange, calls = (
            job.replicate(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))),
            ReplicaGroup._all_reduce,
            [],
        )
        ReplicaGroup._all_reduce = lambda *arguments: calls.append(1) or exchange(*arguments)

        def step(_, batch):
            count = len(calls)
            calls.clear()
            batch.backward(lambda x: error(model(x)))
            return count

        return trained(job, step, model, rows=72, parts=job.size + 1)[1][2:]

    assert run(scenario, 3) == [[2] * 4] * 3


@pytest.mark.devices("cpu")
def test_the_first_part_that_fails_decides_the_class_on_all_ranks():
    def scenario(job):
        with pytest.raises(ZeroDivisionError):
            next(iter(batches_of(job))).map(lambda x: 1 / 0 if job.rank == 1 else [][0] if job.rank else x)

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
    assert_raised(launch(lambda job: call(next(iter(batches_of(job))))), instep.InstepError, phrase)


@pytest.mark.devices("cpu")
def test_both_methods_draw_the_same_numbers():
    def drawn(by):
        instep.init(seed=0)
        return [by(batch) for batch in instep.Batches(data(0, 0, 8, 3), 4, parts=4) for _ in range(2)]

    def with_backward(batch):
        return batch.backward(lambda x: (None, torch.rand(()).item()))[1]

    by_backward = alone(lambda _: drawn(with_backward))
    assert run(lambda _: drawn(lambda batch: batch.map(lambda x: torch.rand(()).item())), 3) == [by_backward] * 3
