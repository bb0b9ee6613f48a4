"""A model may gain, lose, replace or freeze parameters during training."""

import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import instep
from support.ranks import assert_same_bits, data, error, grads, like_one_process, net, run, sgd, words


def append(model):
    model.append(nn.Linear(3, 3))


def insert(model):
    model.insert(0, nn.Linear(3, 3))


def delete(model):
    del model[0]


def replace(model):
    model[0].weight = nn.Parameter(torch.randn(3, 3))


def write_the_table(model):
    model[0]._parameters["weight"] = nn.Parameter(torch.randn(3, 3))


def write_a_plain_tensor(model):
    model[0]._parameters["weight"] = torch.randn(3, 3, requires_grad=True)


def widen(model):
    model.zero_grad()
    for parameter, shape in ((model[0].weight, (5, 3)), (model[0].bias, (5,)), (model[2].weight, (3, 5))):
        parameter.data = torch.randn(shape)


def narrow_in_place(model):
    model.zero_grad()
    model[2].weight.data, model[2].bias.data = model[2].weight.data[:2], model[2].bias.data[:2]


def freeze(model):
    model[0].requires_grad_(False)


def assign(model):
    model.load_state_dict(net().state_dict(), assign=True)


def swap(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    model.load_state_dict(net().state_dict())
    model.to(torch.float64, memory_format=torch.preserve_format)


def parametrize(model):
    parametrizations.weight_norm(model[0])


def prune_half(model):
    prune.l1_unstructured(model[2], "weight", 0.5)


def tie(model):
    model[2].weight = model[0].weight


def transpose_memory(model):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


CHANGES = [append, insert, delete, replace, write_the_table, write_a_plain_tensor, widen, narrow_in_place]
CHANGES += [freeze, assign, swap, parametrize, prune_half, tie, transpose_memory]


@pytest.mark.quick(1)
@like_one_process
def test_each_kind_of_change_is_averaged_at_the_next_backward(job):
    results = {}
    for change in CHANGES:
        model = job.train(job.replicate(net(), bucket_cap_mb=1e-5))
        change(model)
        model.zero_grad()
        job.mean(lambda r: error(model(data(r, 9)))).backward()
        first = {name: gradient.clone() for name, gradient in grads(model).items() if gradient is not None}
        results[change.__name__] = [first, job.train(model).state_dict()]
    return results


@like_one_process
def test_unfreezing(job):
    model = job.replicate(net().requires_grad_(False))
    for layer in (model[2], model[0]):
        layer.requires_grad_(True)
        job.train(model)
    return model


@like_one_process(tolerance=1e-5)
def test_cast(job):
    model = job.train(job.replicate(net())).float()
    return job.train(model, lambda r, i: error(model(data(r, i).float())))


@like_one_process
def test_parameter_made_in_forward(job):
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(3, 3)

        def forward(self, x):
            if not hasattr(self, "gain"):
                self.gain = nn.Parameter(torch.rand(3))
            return self.first(x) * self.gain

    model = job.replicate(Growing())
    job.mean(lambda r: error(model(data(r, 0)))).backward()
    return grads(model)


@like_one_process
def test_lazy_modules(job):
    return job.train(job.replicate(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3))))


def test_lazy_module_that_only_one_rank_has_run(transport):
    def scenario(job):
        model = nn.ModuleList([nn.Linear(3, 3), nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())])
        job.replicate(model)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            job.train(model, lambda r, i: error(model[(r + i) % 2](data(r, i))))
        return model

    first, second, expected = run(scenario, reference=True)
    assert_same_bits(first, second)
    torch.testing.assert_close(first, expected)


@like_one_process
def test_a_path_for_each_rank_and_step(job):
    layers = job.replicate(nn.ModuleList(nn.Linear(3, 3) for _ in range(9)), bucket_cap_mb=1e-5)

    def loss_of(rank, step):
        x = data(rank, step)
        for index in words(rank, step // 3, 8)[:2]:
            x = layers[index](x).tanh()
        return error(x)

    job.train(layers, loss_of, 15, torch.optim.AdamW(layers.parameters(), 0.05))
    assert layers[8].weight.grad is None
    return layers


@like_one_process
def test_functional_call_lends_no_parameters(job):
    class SelfTuning(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if not isinstance(self.weight, nn.Parameter):
                error(y).backward(inputs=[self.weight], retain_graph=True)
            return y

    model = job.replicate(SelfTuning(3, 3))
    if job.rank == 0:
        torch.func.functional_call(model, {"weight": torch.ones(3, 3, requires_grad=True)}, data(0, 0))
    inner = job.replicate(net())

    def loss_of(rank, step):
        doubled = {name: parameter * 2 for name, parameter in inner.named_parameters()}
        return error(model(torch.func.functional_call(inner, doubled, data(rank, step))))

    return job.train(nn.ModuleList([model, inner]), loss_of)


def test_new_values_that_differ_become_rank_zeros_and_their_gradient_is_an_error(transport):
    def scenario(job):
        model = job.replicate(net())
        model[0].weight = nn.Parameter(torch.full((3, 3), 1 + job.rank / 10))
        with pytest.raises(instep.MismatchError, match=r"0\.weight(.|\n)*instep\.sync\(model\)"):
            error(model(data(job.rank, 0))).backward()
        model.unused = nn.Parameter(torch.full((3,), 2.0 + job.rank))
        with pytest.warns(instep.InstepWarning, match="unused") as caught:
            job.train(model, steps=2)
        assert len(caught) == 1 and caught[0].filename.endswith("ranks.py") and (model.unused == 2).all()
        model[2].weight = nn.Parameter(torch.full((3, 3), job.rank + 7.0))
        instep.sync(model)
        instep.verify(job.train(model))

    run(scenario)


def test_optimizer_that_holds_a_replaced_parameter_is_warned_once():
    def scenario(job):
        model = job.replicate(nn.Sequential(nn.Linear(3, 3), *net()))
        optimizer = sgd(model)
        del model[0]
        job.train(model, optimizer=optimizer)
        replace(model)
        with pytest.warns(instep.InstepWarning, match=r"SGD still holds .* 0\.weight") as caught:
            job.train(model, optimizer=optimizer)
        assert len(caught) == 1

    run(scenario)


def test_a_dropped_model_is_freed_at_once(transport):
    def scenario(job):
        model = job.train(job.replicate(net()))
        references = [weakref.ref(thing) for thing in (model, model[0], model[0].weight, model[0].weight.grad)]
        del model
        assert [reference() for reference in references] == [None] * 4

    run(scenario)
