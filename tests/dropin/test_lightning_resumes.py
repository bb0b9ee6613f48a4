"""A Lightning run on `Batches` sees each batch once, wherever it is stopped, and however often."""

from pathlib import Path

import pytest
import torch

import instep
from support.dropin import imported
from support.ranks import assert_raised, launch, run

EPOCHS = 3


def source(kind, samples):
    class Whole(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples)

    return {"dataset": samples, "shards": lambda index, count: iter(samples[index::count]), "whole": Whole()}[kind]


def trained_on(lightning, batches, checkpoint, folder, saves, limit):
    """Fit, with checkpoints in `folder`, and return each step's epoch and first sample."""
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.net = False, torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def training_step(self, batch):
            self.optimizers().zero_grad()
            batch.backward(lambda x: self.net(x[:, None]).mean())
            self.optimizers().step()
            seen.append((self.current_epoch, int(batch.map(lambda x: x)[0])))

    saver = lightning.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saves)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **limit).fit(
        Module(), batches, ckpt_path=checkpoint
    )
    return seen


@pytest.fixture
def lightning(in_a_folder):
    return imported("lightning.pytorch")


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [5, 2])
@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
@pytest.mark.parametrize("saves", ["every_n_train_steps", "every_n_epochs"])
@pytest.mark.parametrize("kind", ["dataset", "shards", "whole"])
def test_a_run_that_resumes_from_a_resumed_run_sees_each_batch_once(lightning, kind, saves, limit, size):
    expected = [(epoch, first) for epoch in range(EPOCHS) for first in range(0, size, 2)]

    def resume(checkpoint, folder):
        batches = instep.Batches(source(kind, torch.arange(float(size))), 2, parts=2)
        end = {limit: EPOCHS if limit == "max_epochs" else len(expected)}
        seen = trained_on(lightning, batches, checkpoint, folder, {saves: 1}, end)
        steps_before = int(checkpoint.stem.removeprefix("step=")) if checkpoint else 0
        assert seen == expected[steps_before:], checkpoint
        return sorted(Path(folder).glob("*.ckpt"))

    def scenario(_):
        checkpoints = resume(None, "first")
        assert len(checkpoints) >= EPOCHS
        for checkpoint in checkpoints[:-1]:
            resume(resume(checkpoint, f"after-{checkpoint.stem}")[0], "last")

    run(scenario, 1)


def test_a_stream_that_was_at_another_epoch_starts_at_lightnings_first(lightning):
    def scenario(_):
        batches = instep.Batches(source("shards", torch.arange(4.0)), 2, parts=2)
        batches.epoch = 5
        return trained_on(lightning, batches, None, "first", {}, {"max_epochs": 1})

    assert run(scenario, 1) == [[(0, 0), (0, 2)]]


def test_a_resume_is_refused_where_lightning_does_not_say_that_it_resumes(lightning):
    def scenario(_):
        def fit(checkpoint):
            batches = instep.Batches(torch.arange(4.0), 2)
            trained_on(lightning, batches, checkpoint, "first", {"every_n_train_steps": 1}, {"max_epochs": 1})

        fit(None)
        # As in Lightning 2.4.
        lightning.loops._FitLoop.on_run_start = lambda loop: delattr(loop, "_loaded_from_state_dict")
        fit("first/step=1.ckpt")

    assert_raised(launch(scenario, 1), instep.InstepError, "Install Lightning 2.5")
