"""A loss that is seen to be no mean over samples is refused, with the line that fixes it."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import instep
from support.failures import refusal
from support.in_parts import fit
from support.ranks import assert_matches_one_process, data, run

TOKENS = torch.randint(1, 8, (24, 6), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.where(torch.arange(6) < 2 + torch.arange(24)[:, None] % 5, -100)
ROWS = [{"tokens": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS, strict=True)]


def train(job, loss_of, reduction="mean", **options):
    torch.manual_seed(0)
    model, device = job.replicate(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))), torch.get_default_device()

    def of_part(part):
        return loss_of(model(part["tokens"].to(device)), part["labels"].to(device))

    def step(batch):
        of_part(batch).backward() if job.is_reference else batch.backward(of_part, reduction)

    with torch.device("cpu"):
        batches = torch.utils.data.DataLoader(ROWS, 12) if job.is_reference else instep.Batches(ROWS, 12, **options)
        batches = list(batches)
    fit(model, batches, step)
    return model


def over_tokens(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def class_weights():
    return torch.arange(1.0, 9.0)


FIXED_BY_COUNT = {
    "padding": over_tokens,
    "shifted labels, scaled": lambda logits, labels: over_tokens(logits[:, :-1], labels[:, 1:]).mean() / 2,
    "label smoothing": lambda logits, labels: over_tokens(logits, labels, label_smoothing=0.1),
    "classes in a dimension": lambda logits, labels: F.nll_loss(logits.log_softmax(2).transpose(1, 2), labels),
    "class weights": lambda logits, labels: over_tokens(logits, labels, weight=class_weights()),
}


@pytest.mark.parametrize(("size", "parts"), [(1, 5), (2, None), (3, 12)])
def test_the_line_in_the_error_gives_the_whole_batchs_mean(size, parts):
    texts = run(lambda job: [refusal(train, job, loss_of, parts=parts) for loss_of in FIXED_BY_COUNT.values()], size)
    assert texts == [texts[0]] * size
    lines = [re.search(r"count=(lambda part: .*)\)\.$", text)[1] for text in texts[0]]
    assert lines[1] == "lambda part: (part['labels'][..., 1:] != -100).sum()"

    def scenario(job):
        counts = [eval(line, {"class_weights": class_weights().cpu()}) for line in lines]
        pairs = zip(FIXED_BY_COUNT.values(), counts, strict=True)
        return [train(job, loss_of, parts=parts, count=count).state_dict() for loss_of, count in pairs]

    assert_matches_one_process(scenario, size)


@pytest.mark.devices("cpu")
def test_a_loss_with_two_denominators_is_told_that_count_serves_one():
    def two_tasks(logits, labels):
        return over_tokens(logits, labels) + F.cross_entropy(logits[:, 0], labels[:, 0])

    assert all("count= serves one" in text for text in run(lambda job: refusal(train, job, two_tasks, parts=4)))


RIGHT = {
    "equally many tokens": lambda logits, labels: over_tokens(logits[:, :2], labels[:, :2]),
    "a mean for each sample": lambda logits, labels: sum(map(F.cross_entropy, logits, labels)) / len(labels),
    "weighed by hand": lambda logits, labels: over_tokens(logits, labels) * (labels >= 0).sum() / len(labels),
    "a sum, divided": lambda logits, labels: over_tokens(logits, labels, reduction="sum") / len(labels),
    "divided in place": lambda logits, labels: F.l1_loss(logits, 0 * logits, reduction="sum").div_(len(labels)),
    "batchmean": lambda logits, _: F.kl_div(logits.log_softmax(2), (0 * logits).softmax(2), reduction="batchmean"),
    "for the log only": lambda logits, labels: logits.square().mean() + 0 * over_tokens(logits, labels).detach(),
}


@pytest.mark.devices("cpu")
def test_means_over_samples_pass():
    assert_matches_one_process(lambda job: [train(job, each, parts=5).state_dict() for each in RIGHT.values()], 3)


SUMS = {
    "cross-entropy": lambda logits, labels: over_tokens(logits, labels, reduction="sum"),
    "smoothed": lambda logits, labels: over_tokens(logits, labels, reduction="sum", label_smoothing=0.1),
    "a module": lambda logits, _: nn.MSELoss(reduction="sum")(logits / 9, data(0, 0, 8).expand_as(logits)),
    "made of other operators": lambda logits, _: F.l1_loss(logits / 9, 0 * logits, reduction="sum"),
}


@pytest.mark.devices("cpu", "cuda")  # the simulator has no summed mse_loss
@pytest.mark.parametrize(("size", "parts"), [(1, None), (3, 4)])
def test_a_sum_is_not_taken_for_a_mean(size, parts):
    for texts in run(lambda job: [refusal(train, job, loss_of, parts=parts) for loss_of in SUMS.values()], size):
        assert all('batch.backward(function, reduction="sum")' in text and "test_means.py" in text for text in texts)
    assert_matches_one_process(
        lambda job: [train(job, f, "sum", parts=parts).state_dict() for f in SUMS.values()], size
    )
