"""Weights that drift apart between the ranks are found, and `verify` and `sync` name and fix them."""

import logging
import warnings

import pytest
import torch
from torch import nn

import instep
from support import platforms
from support.ranks import assert_raised, assert_same_bits, data, error, launch, net, run, sgd


def with_table(job, **options):
    model = net()
    model.table = nn.Parameter(torch.randn(3_000_000, dtype=torch.float16), requires_grad=False)
    return job.replicate(model, **options)


def flip(parameter, index):
    parameter.data.view(torch.uint8).view(-1)[index] ^= 8 if index % 2 else 1


@pytest.mark.parametrize(("size", "culprit", "index"), [(2, 1, 1), (3, 0, 3_333_333), (4, 2, -1)])
@pytest.mark.quick(2)
def test_one_flipped_bit_of_an_exponent_is_found_within_100_steps(transport, size, culprit, index):
    def scenario(job):
        model = job.train(with_table(job), steps=7 * size)
        if job.rank == culprit:
            flip(model.table, index)
        job.train(model, steps=100)

    assert_raised(launch(scenario, size), instep.DriftError, f"  rank {culprit}   differs", "in table   ")


@pytest.mark.parametrize("name", ["table", "0.bias"])
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_a_write_through_data_is_found_in_the_first_steps(name, steps_before):
    def scenario(job):
        model = job.train(with_table(job), steps=steps_before)
        model.get_parameter(name).data[-1] += job.rank
        for _ in range(3 if steps_before else 1):
            job.train(model, steps=1)[0].bias.sum().item()

    assert_raised(launch(scenario), instep.DriftError, name)


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=1e-16)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("cause", ["loss scales differ", "Noisy draws random numbers", "lr=1e-16"])
def test_causes_that_recur_are_named_within_five_steps_however_small(cause):
    def scenario(job):
        model = job.train(job.replicate(net()), steps=20)
        torch.manual_seed(job.rank)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0 + 4 * job.rank, enabled="scales" in cause)
        rate = 1e-16 * (1 + 9 * job.rank) if "lr" in cause else 0.1
        optimizer = (Noisy if "Noisy" in cause else torch.optim.SGD)(model.parameters(), rate)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(error(model(data(job.rank, step)))).backward()
            scaler.step(optimizer), scaler.update()

    assert_raised(launch(scenario), instep.DriftError, cause)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("then", ["steps", "save"])
def test_rounding_is_healed_with_a_line_in_the_log(dtype, then, transport, tmp_path):
    def scenario(job):
        model, handler, lines = job.replicate(net(9).to(dtype)), logging.Handler(), []
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("instep").addHandler(handler)

        def loss_of(rank, step):
            platforms.synchronise()  # a host that runs ahead of its device finds drift later
            return error(model(data(rank, step).to(dtype)))

        def train(steps):
            # Momentum would carry the rounding on, and `verify` could come before the next repair.
            job.train(model, loss_of, steps, torch.optim.SGD(model.parameters(), 0.1))

        train(3)
        with torch.no_grad():  # as a schedule-free optimizer's eval() and train() do
            for each in () if job.rank else model.parameters():
                other = 3 * each.flip(0)
                each.lerp_(other, -0.3).lerp_(other, 0.3 / 1.3)
        train(12) if then == "steps" else instep.save(tmp_path / "run.pt", model=model)
        instep.verify(model)
        return ["differed by rounding" in line for line in lines]

    assert run(scenario) == [[True], []]


def test_found_while_the_model_keeps_changing_and_in_a_model_that_no_backward_reaches():
    def scenario(job):
        teacher, student = job.replicate(nn.Linear(3, 3)), job.replicate(net())
        teacher.weight.data[0] += job.rank
        for step in range(100):
            student[0] = nn.Linear(3, 3, bias=step % 2 == 0)
            job.train(student, steps=1)

    assert_raised(launch(scenario), instep.DriftError, "Linear", "in weight")


def test_differing_learning_rates_are_named(transport):
    def scenario(job):
        model = job.replicate(net())
        job.train(model, steps=100, optimizer=torch.optim.Adam(model.parameters(), 0.01 if job.rank == 2 else 0.02))

    assert_raised(launch(scenario, 3), instep.DriftError, "rank 2      Adam lr=0.01", "ranks 0-1   Adam lr=0.02")


@pytest.mark.parametrize(("on_drift", "warnings_given"), [("warn", 1), ("ignore", 0)])
def test_warn_and_ignore_let_training_go_on(on_drift, warnings_given):
    def scenario(job):
        model = job.replicate(net(), on_drift=on_drift)
        model[0].bias.data += job.rank
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.train(model, steps=250)
        with pytest.raises(instep.DriftError):
            instep.verify(model)
        return [warning.category for warning in caught]

    assert run(scenario) == [[instep.InstepWarning] * warnings_given] * 2


@pytest.mark.devices("cpu", "cuda")  # the simulator has no sparse tensors
@pytest.mark.quick(1)
def test_heal_copies_weights_and_optimizer_state(transport):
    def scenario(job):
        model = job.replicate(nn.Sequential(nn.Embedding(4, 3, sparse=True), net()), on_drift="heal")
        for_table = torch.optim.SGD(model[0].parameters(), 0.01, momentum=0.5)
        for_rest = torch.optim.AdamW(model[1].parameters(), 0.01 * (1 + job.rank), amsgrad=True)
        with pytest.warns(instep.InstepWarning, match="rank 0's weights and optimizer state") as caught:
            for step in range(200):
                model.zero_grad()
                error(model(torch.tensor([(job.rank + step) % 4]))).backward()
                for_table.step(), for_rest.step()
                if step == 0:
                    for_rest.state[model[1][0].bias]["step"] += job.rank
                    for_table.state[model[0].weight]["momentum_buffer"] *= 1 + job.rank
        assert [warning.category for warning in caught].count(instep.InstepWarning) == 1
        instep.verify(model)
        return for_rest.state_dict()["state"], for_rest.param_groups[0]["lr"]

    first, *others = run(scenario, 3)
    assert first[1] == 0.01
    assert_same_bits(others, [first, first])


def test_verify_names_everything_at_once_and_sync_fixes_it(transport):
    def scenario(job):
        model = job.replicate(nn.Sequential(net(), nn.BatchNorm1d(3)))
        instep.verify(model)
        if job.rank == 1:
            flip(model[0][2].bias, 0)
            model[0][0].weight.data = model[0][0].weight.data.flip(0)
            model[1].running_var += 1
        with pytest.raises(instep.DriftError, match=r"rank 1 .* in 0\.0\.weight, 0\.2\.bias, 1\.running_var"):
            instep.verify(model)
        instep.sync(model)
        instep.verify(job.train(model, steps=100))

    run(scenario, 3)


@pytest.mark.devices("cpu", "cuda")  # the simulator cannot resize a storage
def test_the_check_lets_weights_be_offloaded():
    def scenario(job):
        model = job.train(job.replicate(net()), steps=100)
        instep.verify(model)
        for parameter in model[2].requires_grad_(False).parameters():
            parameter.untyped_storage().resize_(0)
        job.train(model[0], steps=100)

    run(scenario)


def test_nans_in_the_same_places_are_not_drift():
    def scenario(job):
        model = job.replicate(net())
        model[0].weight.data[0] = -torch.nan if job.rank else torch.nan
        instep.verify(job.train(model, steps=100))
        assert model[2].weight.isnan().all()
        model[2].weight.data[0, 0] = 1 if job.rank else torch.nan
        with pytest.raises(instep.DriftError):
            instep.verify(model)

    run(scenario)


def test_updates_with_no_optimizer_that_leave_no_gradient_are_checked_too():
    def scenario(job):
        idle, model = job.train(job.replicate(net())), job.replicate(net())

        def update(parameter):
            parameter.data -= parameter.grad / 10
            parameter.grad = None

        model[0].bias.register_post_accumulate_grad_hook(update)
        for step in range(100):
            model.zero_grad()
            error(model(data(job.rank, step))).backward()
        return idle

    assert_raised(launch(scenario), instep.DriftError, "0.bias")


def test_a_step_by_hand_inside_backward_is_caught_as_drift():
    def scenario(job):
        model = job.replicate(net())
        model[0].bias.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad / 10).tolist() and None)
        optimizer = sgd(model)
        for step in range(100):
            optimizer.zero_grad()
            error(model(data(job.rank, step))).backward()

    assert_raised(launch(scenario), instep.DriftError, "0.bias")


@pytest.mark.parametrize("clears", [lambda p: setattr(p, "grad", None), lambda p: p.grad.zero_()])
def test_weights_that_a_gradient_hook_updates_unseen_are_checked(clears):
    def scenario(job):
        def update(parameter):
            parameter.data -= 0.1 * parameter.grad
            clears(parameter)

        for parameter in (model := job.replicate(net())).parameters():
            parameter.register_post_accumulate_grad_hook(update)
        for step in range(80):
            error(model(data(job.rank, step))).backward()

    assert_raised(launch(scenario), instep.DriftError)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("faulty", [0, 1])
def test_each_of_two_optimizers_that_take_turns_is_watched(faulty):
    def scenario(job):
        models = [job.replicate(net()), job.replicate(net())]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for step in range(38):
            optimizers[faulty].param_groups[0]["lr"] *= 1 + (step == 35) * job.rank
            for model, optimizer in zip(models, optimizers, strict=True):
                job.train(model, steps=1, optimizer=optimizer)

    assert_raised(launch(scenario), instep.DriftError)
