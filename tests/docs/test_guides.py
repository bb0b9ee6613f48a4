"""What the guides to checkpoints, launching, pre-emption, streams, speed, DDP and the checker say of their programs."""

import os
import re
import sys

import pytest
import torch
from checkpoint.test_checkpoint_urls import server  # noqa: F401 - a fixture
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from instep._checker.analysis.causes import CAUSES, NOTES
from support import scripts
from support.manual import assert_same_text, run_program
from support.page_blocks import blocks, patched, replaced
from support.ranks import alone

pytestmark = pytest.mark.devices("cpu")


def program(page, number=0):
    return blocks(f"how-to/{page}", "python")[number]


def diff(page, number=0):
    return blocks(f"how-to/{page}", "diff")[number]


def shown(page, number=0):
    return blocks(f"how-to/{page}", "text")[number]


def in_order(code):
    """Turn off the shuffle, which plain PyTorch would draw in another way."""
    return replaced(code, "shuffle=True", "shuffle=False")


def run_on(size, code, folder):
    """Return what rank 0 has printed, and its model's state. A program may leave by `SystemExit`."""
    code = f"import contextlib\nwith contextlib.suppress(SystemExit):\n    exec({code!r})"
    printed, states = run_program(code, size, folder)[0]
    return printed, states["model"]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def in_plain_pytorch(train):
    """Return the state of the model that `train` returns, in a fresh process that uses nothing of instep."""

    def scenario(_):
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(0)
        return train().state_dict()

    return alone(scenario)


def plain_classifier(epochs, optimizer=torch.optim.AdamW, lr=0.1, decay=1.0, samples=96):
    """Train the model of most of these pages on whole batches of 24."""

    def train():
        inputs, model = torch.randn(samples, 8), nn.Linear(8, 4)
        stepper = optimizer(model.parameters(), lr=lr)
        for _ in range(epochs):
            for x in inputs.split(24):
                stepper.zero_grad()
                F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
                stepper.step()
            stepper.param_groups[0]["lr"] *= decay
        return model

    return in_plain_pytorch(train)


def test_a_checkpoint_resumes_at_another_world_size(tmp_path):
    first = program("checkpoints")
    longer = replaced(first, "epoch < 2", "epoch < 4")
    run_on(2, first, tmp_path / "shown")
    printed, weights = run_on(3, longer, tmp_path / "shown")
    assert_same_text(printed, shown("checkpoints", 1))
    assert_same_weights(weights, run_on(1, longer, tmp_path / "never stopped")[1])
    run_on(2, in_order(first), tmp_path)
    assert_same_weights(run_on(1, in_order(longer), tmp_path)[1], plain_classifier(4, decay=0.8))


@pytest.mark.slow
def test_the_last_few_checkpoints_are_kept_and_the_newest_is_loaded(tmp_path):
    code = in_order(program("checkpoints", 1)) + "instep.load('none', missing_ok=True)  # waits for the last file"
    run_on(2, code, tmp_path)
    names = sorted(os.listdir(tmp_path / "checkpoints"))
    assert names[-2:] == ["epoch-00004.pt", "epoch-00005.pt"] and len(names) <= 3
    assert_same_weights(
        run_on(1, replaced(code, "optimizer.step()", "raise ValueError"), tmp_path)[1], plain_classifier(5)
    )


def test_a_run_resumes_from_s3(server, tmp_path):  # noqa: F811
    code = program("object-storage") + "instep.load(URL)  # waits for the upload, as the program's end would"
    first, second = shown("object-storage").splitlines()
    assert_same_text(run_on(2, replaced(code, "epoch < 2", "epoch < 1"), tmp_path)[0], first)
    printed, weights = run_on(1, code, tmp_path)
    assert_same_text(printed, second)
    assert not os.listdir(tmp_path)
    assert_same_weights(weights, run_on(1, replaced(code, "s3://", "memory://"), tmp_path)[1])


def test_a_preempted_run_goes_on_at_the_next_batch(tmp_path):
    code, lines = patched(program("preemption"), diff("preemption")), shown("preemption").splitlines(keepends=True)
    assert_same_text(run_on(2, code, tmp_path / "shown")[0], "".join(lines[:3]))
    assert_same_text(run_on(3, code, tmp_path / "shown")[0], "".join(lines[3:]))
    run_on(2, in_order(code), tmp_path)
    assert_same_weights(run_on(1, in_order(code), tmp_path)[1], plain_classifier(2))


@pytest.mark.slow
def test_the_notebooks_program(tmp_path):
    printed = scripts.finish([sys.executable, scripts.write(tmp_path, program("launching", 1))], cwd=tmp_path)
    assert_same_text("\n".join(re.findall(r"^rank .*", printed, re.M)), shown("launching", 1))


def test_a_stream_gives_the_weights_of_plain_pytorch(tmp_path):
    def train():
        files, model = [torch.randn(12, 8) for _ in range(8)], nn.Linear(8, 4)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for parts in zip(*(torch.cat(files[index::4]).split(10) for index in range(4)), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x := torch.cat(parts)), x[:, :4].argmax(1)).backward()
            optimizer.step()
        return model

    code = replaced(program("streams"), "random.shuffle(own)", "pass")
    assert_same_weights(run_on(3, code, tmp_path)[1], in_plain_pytorch(train))


@pytest.mark.parametrize("way", ["count", "sum", "buckets"])
def test_a_mean_over_tokens_is_the_whole_batchs(way, tmp_path):
    def train():
        texts = [torch.arange(1, length) for length in torch.randint(3, 16, (48,))]
        model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        texts, size = (sorted(texts, key=len), 24) if way == "buckets" else (texts, 16)
        for tokens in pad_sequence(texts, batch_first=True).split(size):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0).backward()
            optimizer.step()
        return model

    code = program("streams", 2)
    code = code if way == "count" else patched(code, diff("streams", ["sum", "buckets"].index(way)))
    printed, weights = run_on(3, code, tmp_path)
    assert_same_weights(weights, in_plain_pytorch(train))
    if way == "sum":
        assert_same_text(printed, shown("streams", 1))


def test_stats_prints_the_table_and_balance_changes_no_result(tmp_path):
    expected = plain_classifier(1, torch.optim.SGD, samples=960)
    printed, weights = run_on(2, program("speed"), tmp_path)
    assert printed.splitlines()[:2] == shown("speed").splitlines()[:2]
    assert_same_weights(weights, expected)
    assert_same_weights(run_on(2, patched(program("speed"), diff("speed")), tmp_path)[1], expected)


@pytest.mark.slow
def test_bfloat16_gradients_are_close_and_not_the_same(group_transport, tmp_path):
    _, weights = run_on(2, patched(program("speed"), diff("speed", 1)), tmp_path)
    error = (weights["weight"] - plain_classifier(1, torch.optim.SGD, samples=960)["weight"]).abs().max()
    assert 1e-5 < error < 1e-2


def on_forked_ranks(code):
    """Leave the process group to the test's ranks, which have started one."""
    return replaced(replaced(code, 'dist.init_process_group("gloo")', ""), "dist.destroy_process_group()", "")


def norms_in(text):
    return "\n".join(sorted(re.findall(r"norm of the weights: \d\.\d{3}", text)))


def test_the_drop_in_cures_the_ddp_script_but_its_weights_depend_on_the_world_size(tmp_path):
    stock = on_forked_ranks(program("migration"))
    drop_in = "import instep\ninstep.patch()\n" + stock
    for number, code in enumerate([stock, drop_in]):
        results = run_program(code, 2, tmp_path)
        assert_same_text(norms_in("".join(printed for printed, _ in results)), norms_in(shown("migration", number)))
    on_two = {name.removeprefix("module."): value for name, value in results[0][1]["model"].items()}
    assert_same_weights(on_two, plain_classifier(1, torch.optim.SGD, lr=0.5))
    assert (run_on(1, drop_in, tmp_path)[1]["module.weight"] - on_two["weight"]).abs().max() > 0.01


@pytest.mark.parametrize("size", [1, 3])
def test_the_ported_script_is_the_same_at_any_world_size(size, tmp_path):
    printed, weights = run_on(size, patched(program("migration"), diff("migration")), tmp_path)
    assert_same_text(printed, shown("migration", 1).splitlines()[-1])
    assert_same_weights(weights, plain_classifier(1, torch.optim.SGD, lr=0.5))


@pytest.mark.slow
def test_the_ddp_script_under_the_real_command(tmp_path):
    printed = scripts.finish(
        [*scripts.INSTEP, "run", "-n", 2, scripts.write(tmp_path, program("migration")).name], cwd=tmp_path
    )
    assert shown("migration", 1).splitlines()[0] in printed
    assert_same_text(norms_in(printed), norms_in(shown("migration", 1)))


@pytest.mark.parametrize("is_fixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_checkers_report(is_fixed, tmp_path):
    scripts.write(tmp_path, patched(program("checker"), diff("checker")) if is_fixed else program("checker"))
    report = scripts.finish([*scripts.INSTEP, "check", "train.py"], status=0 if is_fixed else 1, cwd=tmp_path)
    for line in shown("checker", is_fixed).splitlines():
        assert " ".join(line.split()) in " ".join(report.split())


@pytest.mark.parametrize(("heading", "causes"), [("Findings", CAUSES), ("Notes", NOTES)])
def test_the_checkers_reference_has_every_code(heading, causes):
    section = (scripts.ROOT / "docs/reference/checker.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `([\w-]+)`", section, re.M)) == {cause.code for cause in causes.values()}
