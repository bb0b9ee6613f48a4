"""The how-to pages' programs end on 3 ranks as plain PyTorch does in one process, on whole batches.

A reference runs the program's first lines, which make its data and models, and then a loop that is written here.
"""

import itertools
import random
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn
from torch.utils.data import DistributedSampler

import instep
from support.manual import PROGRAMS
from support.ranks import alone, assert_raised, launch, run

CASES = []
PAGES = "batch-norm contrastive custom-loops finetune metrics mixup other-losses several-models state-in-a-loss"
NO_INSTEP = SimpleNamespace(
    init=lambda seed: (torch.manual_seed(seed), SimpleNamespace(device=torch.device("cpu")))[1],
    replicate=lambda model, **_: model,
    SyncBatchNorm=SimpleNamespace(convert_sync_batchnorm=lambda model: model),
)


def reference_for(start, tolerance=1e-9):
    """Register a reference for the program whose name starts so. It returns the globals that are to be compared too."""
    (name,) = (each for each in PROGRAMS if each.startswith(f"how-to/{start}"))
    marks = [pytest.mark.slow] * ("slow" in PROGRAMS[name].marks)
    return lambda reference: CASES.append(pytest.param(name, reference, tolerance, id=start, marks=marks))


def without_noise_in_parts():
    """Make what a part would draw a function of its data, since plain PyTorch cannot draw the same numbers."""
    F.dropout = lambda x, p=0.5, *_: x + p * (7 * x).sin()
    attend = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *args, **options: attend(*args, **options | {"dropout_p": 0.0})
    torch.randn_like = lambda x: (7 * x).sin()
    torch.distributions.Categorical.sample = lambda policy: (70 * policy.logits).sin().argmax(1)
    random.choice = lambda options: options[0]


def whole(dataset, size=20):
    return [dataset[start : start + size] for start in range(0, len(dataset), size)]


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def classify(p, rows):
    for x, y in rows:
        loss = step(p.optimizer, F.cross_entropy(p.model(x), y))
    return {"loss": loss}


def sampled(dataset):
    """List the batches of 12 that a `DistributedSampler` gives all ranks together."""
    return [dataset[rows] for rows in whole(list(DistributedSampler(dataset, 1, 0)), 12)]


@reference_for("state-in-a-loss#a-running")
def _(p):
    baseline = 0
    for x, y in whole(p.dataset):
        policy = torch.distributions.Categorical(logits=p.model(x))
        rewards = ((actions := policy.sample()) == y).double()
        step(p.optimizer, -((rewards - baseline) * policy.log_prob(actions)).mean())
        baseline = 0.9 * baseline + 0.1 * rewards.mean()
    return {"baseline": baseline}


@reference_for("state-in-a-loss#dinos")
def _(p):
    centre = 0
    for x in whole(p.dataset):
        targets, outputs = p.teacher(F.dropout(x, 0.1)), p.student(F.dropout(x, 0.1))
        loss = step(p.optimizer, F.cross_entropy(outputs / 0.1, ((targets - centre) / 0.04).softmax(1)))
        centre = 0.9 * centre + 0.1 * targets.mean(0)
        for average, parameter in zip(p.teacher.parameters(), p.student.parameters(), strict=True):
            average.data = 0.99 * average.data + 0.01 * parameter.data
    return {"centre": centre, "loss": loss}


@reference_for("state-in-a-loss#a-queue")
def _(p):
    queue = p.queue
    for x in whole(p.dataset):
        keys = (queries := F.normalize(p.model(F.dropout(x, 0.1)))).detach()
        logits = torch.cat([(queries @ keys.T).diag()[:, None], queries @ queue.T], 1)
        loss = step(p.optimizer, F.cross_entropy(logits / 0.2, torch.zeros(len(x), dtype=torch.long)))
        queue = torch.cat([keys, queue[: -len(x)]])
    return {"queue": queue, "loss": loss}


@reference_for("state-in-a-loss#an-rnns")
def _(p):
    hidden = None
    for x in p.waves[:, :, None].split(6, 1):
        outputs, hidden = p.rnn(x, None if hidden is None else hidden.detach())
        loss = step(p.optimizer, F.mse_loss(p.head(outputs)[:, :-1], x[:, 1:]))
    return {"hidden": hidden.transpose(0, 1), "loss": loss}


@reference_for("state-in-a-loss#counters")
def _(p):
    classify(p, whole(p.dataset))


@reference_for("other-losses#padding")
def _(p):
    for x, y in whole(p.dataset):
        loss = step(p.optimizer, F.cross_entropy(p.model(x), y, weight=p.weights))
    return {"loss": loss}


@reference_for("other-losses#two-denominators")
def _(p):
    for graphs in whole(p.dataset, 10):
        nodes, means = torch.cat(graphs), torch.stack([p.model(graph)[:, 1].mean() for graph in graphs])
        loss = step(p.optimizer, F.mse_loss(p.model(nodes)[:, 0], nodes[:, 0]) + (means - 1).square().mean())
    return {"loss": loss}


@reference_for("other-losses#dice")
def _(p):
    for image, mask in whole(p.dataset):
        predicted = p.model(image).sigmoid()
        loss = step(p.optimizer, 1 - (2 * (predicted * mask).sum() + 1) / ((predicted + mask).sum() + 1))
    return {"loss": loss}


@reference_for("other-losses#two-batches")
def _(p):
    for (x, y), u in zip(whole(p.dataset), whole(p.extra, 40), strict=True):
        consistency = F.mse_loss(p.model(F.dropout(u, 0.2)), p.model(u).detach())
        loss = step(p.optimizer, F.cross_entropy(p.model(x), y) + consistency)
    return {"loss": loss}


@reference_for("mixup")
def _(p):
    for x, y in whole(p.dataset):
        partners, factor = torch.randperm(len(x)), torch.distributions.Beta(0.4, 0.4).sample()
        x, y = (each[partners].lerp(each, factor) for each in (x, F.one_hot(y, 4).double()))
        loss = step(p.optimizer, F.cross_entropy(p.model(x), y))
    return {"loss": loss}


@reference_for("contrastive")
def _(p):
    for pair in whole(p.dataset):
        images, texts = p.model(*pair)
        logits = p.model.log_scale.exp() * images @ texts.T
        loss = step(p.optimizer, -(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2)
    return {"loss": loss}


@reference_for("metrics#accuracy")
def _(p):
    return {"logits": p.model(p.inputs)}


@reference_for("metrics#torchmetrics", tolerance=1e-6)
def _(p):
    for metric in (p.f1, p.confusion):
        metric.update(p.model(p.inputs), p.dataset.tensors[1])
    return {"score": p.f1.compute(), "matrix": p.confusion.compute()}


@reference_for("metrics#validating")
def _(p):
    x, y = p.dataset[:48]
    return {"accuracy": (p.model(x).argmax(1) == y).float().mean()}


@reference_for("batch-norm#statistics")
def _(p):
    return classify(p, whole(p.dataset))


@reference_for("batch-norm#weight-averaging")
def _(p):
    for x, y in whole(p.dataset):
        step(p.optimizer, F.cross_entropy(torch.cat([p.model(part) for part in x.chunk(4)]), y))
        p.average.update_parameters(p.model)
    update_bn([part for x in whole(p.inputs) for part in x.chunk(4)], p.average)


@reference_for("several-models#calling")
def _(p):
    for x in whole(p.dataset):
        loss = step(p.optimizer, F.mse_loss(p.model.decoder(p.model.encode(x)), x))
    return {"loss": loss}


@reference_for("several-models#a-gan")
def _(p):
    for real in whole(p.dataset):
        fake = p.generator(torch.randn_like(real))
        first = step(p.for_critic, F.softplus(-p.critic(real)).mean() + F.softplus(p.critic(fake.detach())).mean())
        second = step(p.for_generator, F.softplus(-p.critic(fake)).mean())
    return {"first": first, "second": second}


@reference_for("several-models#unused")
def _(p):
    for index, (x, y) in enumerate(whole(p.dataset)):
        if index == 2:
            p.model[0] = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        loss = step(torch.optim.SGD(p.model.parameters(), 0.5), F.cross_entropy(p.model[0](x), y))
    return {"loss": loss}


@reference_for("custom-loops#mixed")  # in float64, which autocast leaves alone
def _(p):
    for x, y in whole(p.dataset):
        p.optimizer.zero_grad()
        F.cross_entropy(p.model(x), y).backward()
        nn.utils.clip_grad_norm_(p.model.parameters(), 0.5)
        p.optimizer.step()


@reference_for("custom-loops#your-own")
def _(p):
    classify(p, [map(torch.cat, zip(*four, strict=True)) for four in whole(sampled(p.dataset), 4)])


@reference_for("custom-loops#uneven")
def _(p):
    classify(p, sampled(p.dataset))


@reference_for("custom-loops#local-sgd")
def _(p):
    vector, as_vector = nn.utils.vector_to_parameters, nn.utils.parameters_to_vector
    for four in whole(sampled(p.dataset), 4):
        start, ends = as_vector(p.model.parameters()).detach(), []
        for rank in range(3):
            vector(start.clone(), p.model.parameters())
            classify(p, [(x[rank::3], y[rank::3]) for x, y in four])
            ends.append(as_vector(p.model.parameters()).detach())
        vector(sum(ends) / 3, p.model.parameters())


@reference_for("custom-loops#non-linear")
def _(p):
    for x, y in sampled(p.dataset):
        losses = F.cross_entropy(p.model(x), y), p.model(x).square().mean()
        gradients = [torch.autograd.grad(loss, list(p.model.parameters()), create_graph=True) for loss in losses]
        agreement = F.cosine_similarity(*map(nn.utils.parameters_to_vector, gradients), dim=0)
        step(p.optimizer, sum(losses) - 0.1 * agreement)


@reference_for("finetune#padding", tolerance=1e-6)  # transformers computes the loss in float32
def _(p):
    for rows in whole(p.dataset, 8):  # one at a time, with no padding
        logits = torch.cat([p.model(row[None]).logits[0, :-1] for row in rows])
        step(p.optimizer, F.cross_entropy(logits, torch.cat([row[1:] for row in rows])))


@reference_for("finetune#lora")
def _(p):
    return classify(p, whole(p.dataset))


def states_of(names):
    return {key: value.state_dict() for key, value in names.items() if isinstance(value, nn.Module)}


def test_each_program_of_these_pages_has_a_reference():
    programs = {name for name in PROGRAMS if name.partition("#")[0].removeprefix("how-to/") in PAGES.split()}
    assert programs == {case.values[0] for case in CASES}


@pytest.mark.parametrize(
    ("name", "reference", "tolerance", "transport"),
    [
        pytest.param(*case.values, transport, id=case.id, marks=case.marks)
        for case, transport in zip(CASES, itertools.cycle(["group", "shm"]))
    ],
    indirect=["transport"],
)
def test_a_program_ends_as_plain_pytorch_does(name, reference, tolerance, transport, in_a_folder):
    code = PROGRAMS[name].code.replace(" shuffle=True,", "")
    set_up = re.split(r"^(?:batches = |job.seed_each_rank)", code, flags=re.M)[0].replace("import instep\n", "")
    exec("\n".join(re.findall(r"^from .*", code, re.M)), {})  # once, and not in each rank

    def in_one_process(_):
        without_noise_in_parts()
        exec(set_up, names := {"instep": NO_INSTEP})
        values = reference(SimpleNamespace(**names)) or {}
        return states_of(names) | values

    def on_ranks(_):
        without_noise_in_parts()
        exec(code, names := {})
        return {key: names[key] for key in expected} | states_of(names)

    expected = alone(in_one_process)
    for result in run(on_ranks, 3):
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def code_of(start):
    (code,) = (program.code for name, program in PROGRAMS.items() if name.startswith(f"how-to/{start}"))
    return code


@pytest.mark.parametrize(("start", "function"), [("contrastive", "model"), ("other-losses#dice", "sums")])
def test_recomputing_changes_no_result(start, function):
    def weights(code):
        return run(lambda _: exec(code, names := {}) or names["model"])[0]

    recomputing = code_of(start).replace(f"batch.map({function})", f"batch.map({function}, recompute=True)")
    assert recomputing != code_of(start)
    torch.testing.assert_close(weights(recomputing), weights(code_of(start)))


@pytest.mark.parametrize(
    ("start", "old", "new", "message"),
    [
        (
            "state-in-a-loss#a-running",
            "    return -",
            "    baseline.add_(rewards.mean())\n    return -",
            "another part",
        ),
        ("other-losses#padding", "count=lambda part: weights[part[1]].sum(), ", "", "class_weights[part[1]"),
        pytest.param(
            "finetune#padding", "count=count_labels, ", "", "part['labels'][..., 1:] != -100", marks=pytest.mark.slow
        ),
    ],
)
def test_the_mistakes_that_the_pages_warn_of_are_refused(start, old, new, message):
    code = code_of(start).replace(old, new)
    assert_raised(launch(lambda _: exec(code, {}), 1), instep.InstepError, message)
