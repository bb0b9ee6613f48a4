"""`Batches` in Lightning, `transformers.Trainer` and Accelerate: each use gives one process's weights, or an error."""

import itertools
import os
import shutil
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import instep
from support.dropin import imported
from support.manual import PROGRAMS, assert_same_text
from support.ranks import alone, assert_matches_one_process, assert_raised, data, launch, net, run, sgd
from support.scripts import finish, torchrun, write

(PAGE,) = (program for name, program in PROGRAMS.items() if name.startswith("how-to/lightning#"))
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


@pytest.fixture
def lightning(in_a_folder):
    return imported("lightning.pytorch")


def as_under_torchrun(job):
    """Set the variables by which a framework knows that its ranks have been started already."""
    place = {"RANK": job.rank, "LOCAL_RANK": job.rank, "WORLD_SIZE": job.size, "LOCAL_WORLD_SIZE": job.size}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0")


def make_batches():
    return instep.Batches(data(0, 0, 25, 3), 10, parts=4)


def losses(model, x):
    return (model(x) - x).square().mean(1)


def in_plain_pytorch(perturbs=False):
    optimizer = sgd(model := net())
    for x in data(0, 0, 25, 3).split(10) * 2:
        if perturbs:
            x = x + torch.autograd.grad(losses(model, x + (shift := torch.zeros(3).requires_grad_())).mean(), shift)[0]
        optimizer.zero_grad()
        losses(model, x).mean().backward()
        optimizer.step()
    return model


def fit(lightning, job, step, automatic=False, patches=True, replicates=False, source="argument", **options):
    """Train for two epochs, with `step(module, batch)` as the training step."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.net = automatic, job.scramble(net())

        def training_step(self, batch):
            return step(self, batch)

        def configure_optimizers(self):
            return sgd(self)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return make_batches()

    as_under_torchrun(job)
    if patches:
        instep.patch()
    module = instep.replicate(Module()) if replicates else Module()
    trainer = lightning.Trainer(accelerator="cpu", devices=job.size, max_epochs=2, **QUIET, **options)
    trainer.fit(module, Data() if source == "datamodule" else make_batches())
    return module.net


def backward(module, batch, **options):
    return batch.backward(lambda x: losses(module.net, x).mean(), **options)


def manual_step(module, batch, **options):
    module.optimizers().zero_grad()
    backward(module, batch, **options)
    module.optimizers().step()


def step_without_a_result(module, batch):
    backward(module, batch)


def mapped_step(module, batch):
    return batch.map(lambda x: losses(module.net, x)).mean()


def perturbed_step(module, batch):
    shift = torch.zeros(3, requires_grad=True)
    batch.backward(lambda x: losses(module.net, x + shift).mean(), inputs=shift)
    return batch.map(lambda x: losses(module.net, x + shift.grad)).mean()


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("step", "options"),
    [
        (manual_step, {}),
        (manual_step, {"source": "datamodule"}),
        (manual_step, {"patches": False, "replicates": True}),
        (mapped_step, {"automatic": True}),
        (mapped_step, {"automatic": True, "patches": False}),
        (perturbed_step, {"automatic": True}),
    ],
)
def test_lightning_trains_as_one_process_and_instep_logs_nothing(lightning, step, options, caplog):
    def scenario(job):
        if job.is_reference:
            return in_plain_pytorch(perturbs=step is perturbed_step)
        model = fit(lightning, job, step, **options)
        assert not [record for record in caplog.records if record.name == "instep"]
        return model

    assert_matches_one_process(scenario)


@pytest.mark.slow
def test_lightnings_loss_scaler_is_passed_by_hand(lightning):
    def scenario(job):
        if job.is_reference:
            return in_plain_pytorch()
        plugin = lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return fit(lightning, job, lambda *both: manual_step(*both, scaler=plugin.scaler), plugins=[plugin])

    assert_matches_one_process(scenario)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("step", "size", "options"),
    [
        (backward, 1, {}),
        (backward, 2, {"source": "datamodule"}),
        (step_without_a_result, 2, {"accumulate_grad_batches": 2}),
        (lambda module, batch: backward(module, batch, inputs=module.parameters()), 1, {}),
        (lambda module, batch: module.net(batch[0]), 2, {}),
        (lambda module, batch: module.net(**batch), 1, {"source": "datamodule"}),
        (lambda module, batch: module.net(batch), 1, {}),
    ],
)
def test_automatic_optimization_is_refused(lightning, step, size, options):
    results = launch(lambda job: fit(lightning, job, step, automatic=True, **options), size)
    assert_raised(results, instep.InstepError, "self.automatic_optimization = False", "batch.backward")


@pytest.mark.slow
def test_automatic_optimization_is_refused_under_lightnings_older_name(in_a_folder):
    older = imported("pytorch_lightning")
    results = launch(lambda job: fit(older, job, backward, automatic=True), 1)
    assert_raised(results, instep.InstepError, "under Lightning's automatic optimization")


def test_stock_ddp_is_refused_since_the_ranks_would_train_apart(lightning):
    results = launch(lambda job: fit(lightning, job, manual_step, patches=False))
    assert_raised(results, instep.InstepError, "torch's own DistributedDataParallel", "instep.patch()")


def run_the_page(job, code):
    as_under_torchrun(job)
    exec(code, names := {})
    return names["model"].net.state_dict(), names["metrics"]["accuracy"].item()


def test_the_pages_program_trains_and_validates_as_plain_pytorch_does(lightning):
    code = PAGE.code.replace(" shuffle=True,", "").replace("Dropout(0.1)", "Identity()")

    def in_one_process(_):
        torch.manual_seed(0)
        labels = (inputs := torch.randn(150, 8))[:, :4].argmax(1)
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Identity(), nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for x, y in zip(inputs[:96].split(20), labels[:96].split(20), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model.state_dict(), (model(inputs[96:]).argmax(1) == labels[96:]).double().mean().item()

    expected = alone(in_one_process)
    for result in run(lambda job: run_the_page(job, code.replace("max_epochs=3", "max_epochs=1")), 3):
        torch.testing.assert_close(result, expected)


ENDLESS = """
def endless(index, count):
    while True:
        yield from ((inputs[row], labels[row]) for row in torch.randperm(96).tolist() if row % count == index)
batches = instep.Batches(endless, 20, parts=4)
model = Classifier()"""


@pytest.mark.parametrize(
    ("saves", "steps", "changes"),
    [
        ("every_n_train_steps=1", [5, 7], {}),  # at an epoch's last batch, and in mid-epoch
        ("every_n_epochs=1", [10], {}),
        pytest.param("every_n_train_steps=1", [1, 4, 6, 10, 14], {}, marks=pytest.mark.slow),
        pytest.param("every_n_epochs=1", [5], {"model, batches, held_out": "model, batches"}, marks=pytest.mark.slow),
        pytest.param(
            "every_n_train_steps=1",
            [1, 8],
            {"\nmodel = Classifier()": ENDLESS, "max_epochs=3": "max_steps=15, val_check_interval=5"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_pages_program_resumes_on_another_number_of_ranks(lightning, saves, steps, changes):
    code = PAGE.code.replace("every_n_train_steps=2", f'"{{step}}", save_top_k=-1, {saves}').partition("metrics = ")[0]
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)

    def weights(size, checkpoint):
        def scenario(job):
            as_under_torchrun(job)
            exec(code.replace('"last"', repr(checkpoint)), names := {})
            return names["model"]

        return run(scenario, size)[-1]

    expected = weights(2, None)
    shutil.move("checkpoints", "saved")
    for step, size in zip(steps, itertools.cycle([1, 3])):
        torch.testing.assert_close(weights(size, f"saved/step={step}.ckpt"), expected)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_pages_program_prints_the_same_under_python_and_torchrun_and_after_a_stop(tmp_path):
    def printed(start, code, folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        output = finish([*start, write(tmp_path, code)], cwd=tmp_path / folder)
        assert "instep:" not in output
        return next(line for line in output.splitlines() if line.startswith("loss: "))

    assert_same_text(printed([sys.executable], PAGE.code, "whole"), PAGE.output)
    printed([sys.executable], PAGE.code.replace("max_epochs=3", "max_steps=8"), "stopped")
    assert_same_text(printed(torchrun(2), PAGE.code, "stopped"), PAGE.output)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["train_dataset", "eval_dataset", "get_train_dataloader", "get_eval_dataloader"])
def test_the_trainer_of_transformers_is_refused(way, in_a_folder):
    transformers = imported("transformers")
    trainer_class, model_class = transformers.Trainer, transformers.GPT2LMHeadModel

    def scenario(_):
        model = model_class(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        batches = instep.Batches([{"input_ids": row, "labels": row} for row in torch.randint(8, (12, 5))], 4)
        arguments = transformers.TrainingArguments(".", use_cpu=True, report_to=[])
        trainer = trainer_class(model, arguments, **({way: batches} if way.endswith("dataset") else {}))
        if way.endswith("dataloader"):
            setattr(trainer, way, lambda *_: batches)
        trainer.train() if "train" in way else trainer.evaluate()

    assert_raised(
        launch(scenario, 0, reference=True), instep.InstepError, "transformers.Trainer", "Give it the dataset"
    )


@pytest.mark.slow
def test_accelerate_trains_as_one_process_and_its_usual_loop_is_refused():
    accelerate = imported("accelerate")

    def scenario(job):
        if job.is_reference:
            return in_plain_pytorch()
        as_under_torchrun(job)
        instep.patch()
        accelerator, model = accelerate.Accelerator(cpu=True), job.scramble(net())
        wrapper, optimizer, batches = accelerator.prepare(model, sgd(model), make_batches())
        assert isinstance(wrapper, instep.DistributedDataParallel)
        with pytest.raises(instep.InstepError, match=r"batch\.backward"):
            accelerator.backward(losses(wrapper, next(iter(batches))).mean())
        for batch in itertools.chain(batches, batches):
            optimizer.zero_grad()
            batch.backward(lambda x: losses(wrapper, x).mean())
            optimizer.step()
        return model

    assert_matches_one_process(scenario)
