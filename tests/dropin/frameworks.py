"""Ordinary training with each framework, on two CPU ranks. It saves the weights in the working folder."""

import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def make_loader():
    torch.manual_seed(1)
    return DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 1)), batch_size=4, shuffle=True)


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def with_lightning(automatic, **options):
    import lightning

    wrappers = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.net = automatic, make_model()

        def on_train_start(self):
            wrappers.append(self.trainer.strategy.model)

        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            self.log("loss", loss, sync_dist=True)
            if not automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    extras = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3} if automatic else {}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = lightning.pytorch.strategies.DDPStrategy(**options)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet, **extras)
    trainer.fit(Module(), make_loader(), make_loader())
    return wrappers[0]


def with_fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    for index, batch in enumerate(fabric.setup_dataloaders(make_loader())):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss_of(model, batch))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model._forward_module


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = make_model()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), make_loader())
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
    return model


def with_trainer():
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"]))
    arguments = transformers.TrainingArguments(
        ".",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to=[],
    )
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 6))]
    trainer = transformers.Trainer(model, arguments, train_dataset=texts)
    trainer.train()
    return trainer.model_wrapped


TRAININGS = {
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning, automatic": lambda: with_lightning(True),
    "lightning, manual": lambda: with_lightning(False),
    "lightning, manual, static": lambda: with_lightning(False, static_graph=True),
    "fabric": with_fabric,
}

if __name__ == "__main__":
    results = {}
    for name, train in TRAININGS.items():
        wrapper = train()
        results[name] = type(wrapper).__module__, wrapper.state_dict()
    torch.save(results, f"{os.environ['RANK']}.pt")
    time.sleep(0.2)  # a thread of Gloo's that is still at work when Python ends aborts stock DDP
