"""frameworks.py NAME FILE: an ordinary script on stock DDP, for two hosts. Rank 0 saves its weights in FILE."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

HAS_GPU = torch.cuda.is_available()


def trainer():
    import peft
    import transformers

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=500, attn_implementation="eager", **shape)
    model = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear"))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (256, 32))]
    options = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "max_steps": 12, "save_steps": 6}
    options |= {"bf16": True} if HAS_GPU else {"use_cpu": True, "ddp_backend": "gloo"}
    folder = tempfile.mkdtemp(dir=".")
    arguments = transformers.TrainingArguments(folder, learning_rate=1e-2, report_to=[], disable_tqdm=True, **options)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return model


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)]
            self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 12 * 12, 10))

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

    model, images = Module(), torch.utils.data.TensorDataset(torch.randn(256, 3, 16, 16), torch.randint(10, (256,)))
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"precision": "16-mixed", "sync_batchnorm": True} if HAS_GPU else {}
    fitter = lightning.Trainer(devices=1, num_nodes=2, strategy="ddp", gradient_clip_val=1.0, max_epochs=1, **options)
    fitter.fit(model, torch.utils.data.DataLoader(images, 16))
    return model


def hooks():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    dist.init_process_group("nccl" if HAS_GPU else "gloo", device_id=device if HAS_GPU else None)
    models = nn.ModuleList(nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))) for _ in range(3)).to(device)
    cap_mb = 0.5 if HAS_GPU else 25  # over Gloo, stock's PowerSGD mixes up the collectives of several buckets
    narrow, low_rank, zero = (nn.parallel.DistributedDataParallel(model, bucket_cap_mb=cap_mb) for model in models)
    narrow.register_comm_hook(None, default_hooks.fp16_compress_hook)
    low_rank.register_comm_hook(powerSGD_hook.PowerSGDState(None, 2, 3), powerSGD_hook.powerSGD_hook)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (narrow, low_rank)]
    optimizers.append(ZeroRedundancyOptimizer(zero.parameters(), torch.optim.Adam, lr=1e-3))
    torch.manual_seed(dist.get_rank())
    for wrapped, optimizer in zip((narrow, low_rank, zero), optimizers, strict=True):
        for _ in range(8):
            optimizer.zero_grad()
            wrapped(torch.randn(8, 256, device=device)).square().mean().backward()
            optimizer.step()
    return models


os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.manual_seed(0)
torch.use_deterministic_algorithms(True, warn_only=True)
trained = {"trainer": trainer, "lightning": with_lightning, "hooks": hooks}[sys.argv[1]]()
if os.environ["RANK"] == "0":
    weights = nn.utils.parameters_to_vector(trained.parameters()).detach().cpu()
    torch.save({"engine": nn.parallel.DistributedDataParallel.__module__, "weights": weights}, sys.argv[2])
