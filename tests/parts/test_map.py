"""`batch.map` joins the parts' results on every rank, and gradients flow back through it."""

import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import instep
from support.in_parts import batches_of, like_plain_pytorch, on_both_transports, trained
from support.ranks import alone, data, error, net, run

Pair = collections.namedtuple("Pair", ["first", "second"])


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
def test_both_methods_draw_the_same_numbers():
    def drawn(by):
        instep.init(seed=0)
        return [by(batch) for batch in instep.Batches(data(0, 0, 8, 3), 4, parts=4) for _ in range(2)]

    def with_backward(batch):
        return batch.backward(lambda x: (None, torch.rand(()).item()))[1]

    by_backward = alone(lambda _: drawn(with_backward))
    assert run(lambda _: drawn(lambda batch: batch.map(lambda x: torch.rand(()).item())), 3) == [by_backward] * 3
