"""`instep check` finds each fault on its line, and nothing in the corrected script."""

import inspect
import os
import re
import signal
import time
import weakref

import check_cases  # noqa: F401 - it adds its cases
import epoch_cases  # noqa: F401 - likewise
import evidence_cases  # noqa: F401 - likewise
import explained_mean_cases  # noqa: F401 - likewise
import local_cases
import mean_cases  # noqa: F401 - likewise
import pytest
import surrounding_cases  # noqa: F401 - likewise
import torch
import torch.distributed as dist
from scenarios import (
    CORRECT,
    FAULTS,
    HEAD,
    NOTED,
    Net,
    batches,
    epochs_on,
    samples,
    sharded_loader,
    step,
    train,
    wrapped,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from instep._checker.analysis.causes import CAUSES, NOTES
from instep._checker.probe.summaries import summarise
from support.checking import check

CODES = {"bypassed-wrapper", "untracked-parameter", "unsynced-step", "stale-optimizer", "replica-drift"}
CODES |= {"collective-mismatch", "unused-parameter", "sampler-epoch", "same-data", "checkpoint-prefix"}
CODES |= {"wrong-average", "clipped-before-sync", "gather-drops-gradient", "parameter-order"}
CODES |= {"lost-samples", "same-noise", "unreduced-metric", "same-device", "shared-file"}


def marked(case):
    lines, first = inspect.getsourcelines(case)
    return [(mark[1], first + i) for i, line in enumerate(lines) if (mark := re.search(r"# <- (\S+)", line))]


def places(findings):
    return [(finding["code"], finding["line"]) for finding in findings]


def assert_is_of(finding, cause):
    assert re.match(re.escape(cause.message).replace(r"\{detail\}", ".*"), finding["message"], re.S), finding


def assert_clean(status, result):
    assert (status, result["version"], result["findings"], result["notes"]) == (0, 1, [], []), result
    assert "incomplete" not in result


def test_every_cause_has_a_script():
    assert {cause.code for cause in CAUSES.values()} == CODES
    assert {fault.cause for fault in FAULTS.values()} == set(CAUSES)
    assert {cause for _, cause in NOTED.values()} == set(NOTES)


ONE_FOR_EACH_CAUSE = {fault.cause: name for name, fault in reversed(FAULTS.items())}.values()
QUICK = {*ONE_FOR_EACH_CAUSE, *(name for name in FAULTS if name in vars(local_cases))}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]
)
def test_a_fault_is_found_once_on_its_line(name):
    case, cause, parameters, options = FAULTS[name]
    status, result = check(lambda: case(True), timeout=6 if name == "rank_that_sleeps" else 60, **options)
    assert places(result["findings"]) == marked(case), result
    (finding,) = result["findings"]
    assert_is_of(finding, CAUSES[cause])
    assert status == 1 and finding.keys() == {"code", "file", "line", "ranks", "parameters", "message", "fix"}
    assert finding["file"] == inspect.getfile(case) and sorted(finding["parameters"]) == sorted(parameters)
    everyone = list(range(options.get("size", 2)))
    assert finding["ranks"] == ([1] if name in ("bypass_on_one_rank", "unused_on_one_rank") else everyone)
    assert "checker failed" not in result.get("incomplete", "")
    assert ("timed out" in result.get("incomplete", "")) == (name == "rank_that_sleeps")


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.quick(12)
def test_following_the_fix_makes_it_clean(name):
    assert_clean(*check(lambda: FAULTS[name].case(False), **FAULTS[name].options))


@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.quick(8)
def test_correct_code_is_clean(name):
    assert_clean(*check(CORRECT[name]))


@pytest.mark.parametrize("name", NOTED)
def test_ambiguous_evidence_gives_a_note_and_leaves_the_status(name):
    case, cause = NOTED[name]
    status, result = check(case)
    assert (status, result["findings"], places(result["notes"])) == (0, [], marked(case)), result
    assert_is_of(result["notes"][0], NOTES[cause])


def test_a_missing_set_epoch_is_found_in_a_script_that_needs_its_whole_epochs():
    def case():
        (ddp, optimizer), training = wrapped(), DataLoader(samples(), 2, sampler=DistributedSampler(samples()))
        for _ in range(3):
            count = 0
            for (x,) in training:  # <- sampler-epoch
                step(ddp, optimizer, x)
                count += 1
            assert count == len(training)

    assert places(check(case)[1]["findings"]) == marked(case)


def test_ranks_that_have_joined_do_not_hold_up_the_last_step():
    assert_clean(*check(CORRECT["join_in_every_epoch"], steps=4))


def test_a_rank_that_alone_resumes_at_a_later_epoch_is_pointed_at_its_load():
    def case():
        model = Net()
        if dist.get_rank() == 0:
            model.load_state_dict(Net().state_dict())  # <- load
        train(DDP(model), count=2 + dist.get_rank())

    ((_, line),), (finding,) = marked(case), check(case)[1]["findings"]
    assert finding["code"] == "collective-mismatch" and f"test_check.py:{line} loads" in finding["message"]


@pytest.mark.parametrize(("whole_epochs", "epochs"), [(False, 4), (True, 0)])
def test_a_clean_verdict_counts_the_epochs_that_ended(whole_epochs, epochs, capfd):
    _, result = check(lambda: epochs_on(sharded_loader(), count=9), whole_epochs=whole_epochs)
    assert (result["evidence"]["epochs"], result["evidence"]["shortened"]) == (epochs, not whole_epochs)
    output = capfd.readouterr().out
    assert f"{epochs} epochs ended" in output and ("ended long passes early" in output) != whole_epochs


def test_gradients_that_are_all_zero_are_given_as_the_reason():
    def case():
        optimizer = torch.optim.SGD((ddp := DDP(Net())).parameters(), 0.1)
        for x in batches(optimizer):
            (ddp(x) * 0).sum().backward()
            optimizer.step()

    status, result = check(case)
    assert status == 2 and "gradients were zero" in result["incomplete"]


def test_clean_shows_its_evidence(capfd):
    def case():
        model = Net()
        DDP._set_params_and_buffers_to_ignore_for_model(model, HEAD)
        model.body.bias.requires_grad_(False)
        ddp, optimizer = DDP(model), torch.optim.SGD(model.parameters())
        for x in batches(optimizer, 9):
            ddp(x).square().mean().backward()
            optimizer.step()

    assert check(case, steps=4)[1]["evidence"] == {
        "ranks": 2,
        "steps": 4,
        "stopped_early": True,
        "epochs": 0,
        "shortened": False,
        "reductions": {"ddp": 4, "script": 0, "data_parallel": 0},
        "compared": ["body.weight"],
        "averaged": ["body.weight"],
        "compressed": [],
        "left_out": {"frozen": ["body.bias"], "ignored by DDP": HEAD},
    }
    output = capfd.readouterr().out
    assert all(words in output for words in ("stopped before the script did", "4 by DDP", "1 parameter", "head.bias"))
    assert re.search(r"clean, .* Frozen throughout the check, .* never compared: body\.bias\. .* --steps", output)


def test_a_parameter_that_was_not_always_frozen_is_not_said_to_be():
    def case():
        ddp = DDP(model := Net(), find_unused_parameters=True)
        model.head.requires_grad_(False)
        for number, x in enumerate(batches(optimizer := torch.optim.SGD(model.parameters()))):
            model.head.bias.requires_grad_(number == 1)
            ddp(x, whole=False).square().mean().backward()
            optimizer.step()

    assert check(case)[1]["evidence"]["left_out"] == {"frozen": ["head.weight"], "no gradient": ["head.bias"]}


def test_a_fix_that_adds_a_sampler_also_sets_its_epoch():
    adding = [cause.fix for cause in (*CAUSES.values(), *NOTES.values()) if "a DistributedSampler" in cause.fix]
    assert adding and all("set_epoch" in fix for fix in adding)


def test_a_wrapper_that_outlives_its_group_does_not_hang_the_check():
    """Rank 0 drops its wrapper while Gloo's thread still holds Python objects, which is otherwise a matter of luck."""

    def case():
        train(ddp := DDP(Net()))
        time.sleep(0.3 * dist.get_rank())
        dist.all_reduce(torch.ones(1), async_op=True)
        group = weakref.ref(ddp.process_group)
        dist.destroy_process_group()
        del ddp
        assert group() is None

    assert_clean(*check(case, timeout=15))


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda: 1 / dist.get_rank() and dist.barrier(), "failed"),
        (lambda: dist.barrier() if dist.get_rank() else os._exit(5), "failed"),
        (signal.pause, "timed out"),
    ],
)
@pytest.mark.quick(1)
def test_a_run_cut_short_is_never_clean_and_keeps_its_findings(then, reason):
    case = FAULTS["prefix"].case
    status, result = check(lambda: (case(False), then()), timeout=4)
    assert (status, result["findings"]) == (2, []) and reason in result["incomplete"]
    status, result = check(lambda: (case(True), then()), timeout=4)
    assert (status, [finding["code"] for finding in result["findings"]]) == (1, ["checkpoint-prefix"])


def train_alike():
    model = Net()
    model(torch.ones(3)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("case", "size", "reason"),
    [
        (dist.barrier, 2, "took no step"),
        (lambda: (dist.destroy_process_group(), train_alike()), 2, "without a process group"),
        (lambda: train(DDP(Net())), 1, "without a process group"),
        (lambda: train(DDP(Net(), process_group=dist.new_subgroups(1)[0])), 2, "on one rank only"),
        (lambda: torch.optim.SGD(DDP(Net()).parameters()).step(), 2, "no gradient"),
        (train_alike, 2, "nothing was reduced"),
    ],
)
def test_a_script_with_nothing_to_compare_is_not_clean(case, size, reason):
    status, result = check(case, size=size)
    assert status == 2 and reason in result["incomplete"], result


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_a_sketch_is_linear_and_keeps_the_distance(size):
    first, change = torch.randn(2, size, generator=torch.Generator().manual_seed(size))
    summaries = summarise([first, change + 1, first + change + 1])
    one, other, both = (torch.frombuffer(bytearray(summary.sketch), dtype=torch.float32) for summary in summaries)
    assert 0.5 < one.dist(both) / (change + 1).norm() < 1.6
    assert both.dist(one + other) < 1e-5 * both.norm()
    assert summarise([first])[0].digest == summaries[0].digest != summaries[2].digest
