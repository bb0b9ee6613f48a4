"""Functions of a part, as in public bug reports. Each maker takes a replicated model and gives a `Program`."""

import copy
import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from support.ranks import error, net

IMPURE, PURE = {}, {}


@dataclasses.dataclass
class Program:
    loss_of: Callable
    before: Callable = lambda batch: None
    after: Callable = lambda: None
    buffers: dict | None = None


def impure(*phrases):
    """Register an impure function, whose error must contain these phrases."""
    return lambda make: IMPURE.setdefault(make.__name__, (make, phrases))


def pure(make):
    return PURE.setdefault(make.__name__, make)


@impure("a tensor that another part wrote at part_functions.py", "Return the value")
def baseline_in_a_closure(model):
    baseline = torch.zeros(1)

    def reinforced(x):
        baseline.lerp_(model(x).detach().mean(), 0.5)
        return error(model(x) - baseline)

    return Program(reinforced)


@impure("pl_mean of Module")
def path_length_mean_in_a_loss_module_now_and_then(model):
    loss, steps = nn.Module(), []
    loss.register_buffer("pl_mean", torch.zeros(()))

    def regularised(x):
        if len(steps) % 4 != 1:
            return error(model(x))
        latent = torch.randn(len(x), 3, requires_grad=True)
        lengths = torch.autograd.grad(model(latent).sum(), latent, create_graph=True)[0].norm(dim=1)
        mean = loss.pl_mean.lerp(lengths.mean(), 0.1)
        loss.pl_mean.copy_(mean.detach())
        return (lengths - mean).square().mean()

    return Program(regularised, before=steps.append)


@impure("centre of Sequential")
def centre_that_is_assigned_anew(model):
    model.centre = torch.zeros(3)

    def centred(x):
        loss = error(model(x - model.centre))
        model.centre = 0.5 * model.centre + 0.5 * x.mean(0)
        return loss

    return Program(centred)


@impure("queue of Module")
def queue_of_negatives(model):
    (loss := nn.Module()).queue, place = torch.zeros(24, 3), [0]

    def contrast(x):
        keys = model(x)
        value = (keys @ loss.queue.clone().T).logsumexp(1).mean()
        loss.queue[place[0] : place[0] + 1] = keys[:1].detach()
        place[0] = (place[0] + 1) % 24
        return value

    return Program(contrast)


@impure("another part wrote")
def memory_for_each_class_through_data(model):
    memory = torch.zeros(2, 3)

    def pulled(x):
        labels = torch.arange(2)
        value = error(model(x[:2]) - memory[labels])
        memory.data[labels] = x[:2]
        return value

    return Program(pulled)


@impure("another part wrote")
def carried_state(model):
    state = [torch.zeros(1, 3)]

    def recurrent(x):
        state[0] = model(x + state[0].detach()).mean(0, keepdim=True)
        return error(state[0])

    return Program(recurrent)


@impure("another part had as its data")
def the_last_parts_data(model):
    seen = []
    return Program(lambda x: seen.append(x) or error(model(x) - seen[max(0, len(seen) - 2)].mean()))


@impure("another part wrote")
def noise_that_the_first_part_draws(model):
    noise = []
    return Program(lambda x: noise.append(torch.randn(3)) or error(model(x + noise[0])))


@impure("another part wrote")
def counter_in_a_tensor(model):
    calls = torch.zeros(())
    return Program(lambda x: error(model(x)) * calls.add_(1).clamp(max=100))


@impure("of Linear")
def momentum_encoder_in_the_forward_pass(model):
    keys = net().requires_grad_(False)

    def contrast(x):
        for key, query in zip(keys.parameters(), model.parameters(), strict=True):
            key.data = key.data * 0.9 + query.data * 0.1
        return error(model(x) - keys(x))

    return Program(contrast)


@impure("another part wrote")
def probe_that_each_part_steps(model):
    probe = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(probe.parameters(), 0.1)

    def probed(x):
        optimizer.zero_grad()
        error(probe(x)).backward()
        optimizer.step()
        return error(model(x))

    return Program(probed)


@impure("load, shift of Sequential", "buffers=", "update shift after the call")
def experts_counter_and_bias(model):
    model.register_buffer("shift", torch.zeros(3))
    model.register_buffer("load", torch.zeros(3), persistent=False)

    def routed(x):
        model.load += (x > 1).sum(0) + torch.arange(3, device=x.device)
        model.shift += 0.1 * (model.load.mean() - model.load).sign()
        return error(model(x + model.shift))

    return Program(routed, after=lambda: model.load.zero_())


@impure("calls of Sequential", "buffers=")
def counter_that_is_not_persistent_and_never_read(model):
    model.register_buffer("calls", torch.zeros(2), persistent=False)
    return Program(lambda x: (model.calls[0].add_(1), error(model(x)))[1])


@impure("another part wrote")
def leftover_that_reaches_a_buffer_with_a_rule(model):
    model.register_buffer("total", torch.zeros(3))
    running = torch.zeros(3)
    return Program(lambda x: (model.total.add_(running.add_(x.mean(0))), error(model(x)))[1], buffers={"total": "sum"})


@impure("reduce is collective")
def count_of_boxes_over_all_ranks(model):
    def per_box(x):
        dist.all_reduce(boxes := (x > 0).sum().double())
        return error(model(x)) / boxes

    return Program(per_box)


@impure("is collective")
def objects_from_all_ranks(model):
    return Program(lambda x: dist.all_gather_object([None] * dist.get_world_size(), 1) or error(model(x)))


@impure("wrote to .grad", "part_functions.py", "zero_grad()")
def gradients_are_zeroed_in_place(model):
    return Program(lambda x: model.zero_grad(set_to_none=False) or error(model(x)))


@impure("wrote to .grad of 0.bias")
def gradients_are_dropped(model):
    return Program(lambda x: model.zero_grad() or error(model(x)))


@impure("wrote to .grad")
def gradients_are_scaled_through_data(model):
    def decayed(x):
        if model[0].bias.grad is not None:
            model[0].bias.grad.data.mul_(0.5)
        return error(model(x))

    return Program(decayed)


@pure
def caches_that_grow_a_scratch_attribute_and_a_log(model):
    model.register_buffer("table", torch.zeros(0), persistent=False)
    cache, log = {}, []

    def cached(x):
        if len(model.table) < (length := int(10 * x[0, 0].abs())):
            model.table = torch.cat([model.table, torch.arange(len(model.table), length).to(x)])
        ones = cache.setdefault("ones", torch.ones_like(x[0]) + x.new_zeros(3).type_as(x))
        model.doubled = F.dropout(2 * ones, 0.5, training=False)
        model.penalty = model[0](x).square().mean()
        log.append(model.penalty)
        return error(model(x * model.doubled + model.table[:length].sum() / 99)) + model.penalty

    return Program(cached)


@pure
def scratch_memory_that_is_filled_in_pieces(model):
    model.register_buffer("scratch", torch.zeros(12, 3), persistent=False)
    whole = torch.zeros(3)

    def staged(x):
        model.scratch[: len(x), :1], model.scratch[: len(x), 1:] = x[:, :1], x[:, 1:]
        torch.mean(x, 0, out=whole)
        return error(model(model.scratch[: len(x)] - whole))

    return Program(staged)


@pure
def meters(model):
    meter, histogram, last = torch.zeros(()), torch.zeros(2), {}

    def metered(x):
        loss = error(model(x))
        meter.add_(loss.detach())
        histogram[(x[:, 0] > 1).long()] += 1
        last["mean"] = 0.9 * last.get("mean", 0) + loss.detach()
        assert meter.item() > 0
        return loss

    return Program(metered)


@pure
def state_that_is_set_outside_the_parts_after_they_have_written_it(model):
    level = torch.zeros(3)

    def before(batch):
        batch.map(lambda x: level.copy_(x[0]) * 1)
        level.copy_(batch.map(torch.clone).mean(0))

    return Program(lambda x: error(model(x - level)), before)


@pure
def weight_norm_spectral_norm_and_checkpointing(model):
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[2])
    model[1] = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2))
    return Program(lambda x: error(model[2](checkpoint(model[:2], x, use_reentrant=False))))


@pure
def weights_and_a_constant_that_each_part_puts_in_range(model):
    limit = torch.full((3,), 2.0)

    def clipped(x):
        model[0].weight.data.clamp_(-0.3, 0.3)
        return error(model(x * limit.clamp_(max=1.5)))

    return Program(clipped)


@pure
def inner_loops_on_copies(model):
    kept = copy.deepcopy(model)
    optimizer = torch.optim.SGD(kept.parameters(), 0.1)

    def adapted(x):
        kept.load_state_dict(model.state_dict())
        fresh = copy.deepcopy(model)
        for learner, inner in (kept, optimizer), (fresh, torch.optim.Adam(fresh.parameters())):
            for _ in range(2):
                inner.zero_grad()
                error(learner(x)).backward()
                nn.utils.clip_grad_norm_(learner.parameters(), 0.1)
                inner.step()
        return error(model(x) - (kept(x) + fresh(x)).detach())

    return Program(adapted)


@pure
def what_a_part_has_kept_itself_in_an_earlier_pass(model):
    by_part, by_rows, by_index, present = {}, torch.zeros(12, 3), torch.zeros(200, 3), []

    @torch.no_grad()
    def keep(x):
        batch = present[0]
        by_part[batch.part] = by_rows[batch.rows] = by_index[batch.indices] = model(x) + torch.randn(3)
        by_rows[batch.rows] += 1

    def before(batch):
        present[:] = [batch]
        batch.map(keep)

    def loss_of(x):
        batch = present[0]
        return error(model(x) - by_part[batch.part] + by_rows[batch.rows] * by_index[batch.indices])

    return Program(loss_of, before)


@pure
def formulas_that_autograd_changes_under_a_dispatch_mode(model):
    return Program(lambda x: error(model(x).cumprod(1).prod(0)))


@pure
def noise_with_a_seed_of_its_own_and_inference_mode(model):
    cache = []

    def probed(x):
        if not cache:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(1)
                cache.append(torch.randn(3, device="cpu").to(x))
        with torch.inference_mode():
            target = model(x).reshape(-1).view_as(x)
        return error(model(x + cache[0]) - target.clone() / 2)

    return Program(probed)
