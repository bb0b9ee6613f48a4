"""The models that `gpu.py` times. Each is made on the default device, with random weights and one batch."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn


@dataclasses.dataclass
class Workload:
    model: nn.Module
    loss_of: Callable  # takes the model, or its wrapper
    uses_adam: bool = True
    steps_in_a_block: int = 8


def policy():
    model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(256, 256), nn.Tanh())))
    x = torch.randn(512, 256)
    return Workload(model, lambda call: call(x).float().square().mean(), steps_in_a_block=100)


def table(rows, **options):
    """A recommender: a dense embedding table of which a step reads 2,048 rows, before a small MLP."""
    layers = nn.Embedding(rows, 64), nn.Flatten(), nn.Linear(8 * 64, 256), nn.ReLU(), nn.Linear(256, 1)
    ids = torch.randint(rows, (256, 8))
    return Workload(nn.Sequential(*layers), lambda call: call(ids).float().square().mean(), **options)


def vision(name, size, uses_adam):
    import torchvision

    model = getattr(torchvision.models, name)().to(memory_format=torch.channels_last)
    x, y = torch.randn(size, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (size,))
    return Workload(model, lambda call: nn.functional.cross_entropy(call(x), y), uses_adam)


def bert(size, length):
    import transformers

    model, x = transformers.BertForSequenceClassification(transformers.BertConfig()), tokens(size, length)
    return Workload(model, lambda call: call(input_ids=x, labels=x[:, 0] % 2).loss)


def gpt2(size, length):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50304, use_cache=False))
    return next_token(model, tokens(size, length))


def lora(size, length):
    import peft
    import transformers

    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
    config = transformers.Qwen2Config(vocab_size=32000, num_key_value_heads=2, use_cache=False, **shape)
    base = transformers.Qwen2ForCausalLM(config).bfloat16()
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    return next_token(model, tokens(size, length))


def tokens(size, length):
    return torch.randint(1, 30000, (size, length))


def next_token(model, x):
    return Workload(model, lambda call: call(input_ids=x, labels=x).loss)


WORKLOADS = {
    "policy": policy,
    "table": lambda: table(200_000, steps_in_a_block=30),
    "resnet50-64": lambda: vision("resnet50", 64, uses_adam=False),
    "resnet50-256": lambda: vision("resnet50", 256, uses_adam=False),
    "vit-b-64": lambda: vision("vit_b_16", 64, uses_adam=True),
    "bert-32x128": lambda: bert(32, 128),
    "gpt2-8x1024": lambda: gpt2(8, 1024),
    "lora-4x512": lambda: lora(4, 512),
    "table-4gb": lambda: table(2**24, uses_adam=False),  # on one host, NCCL is sent a smaller table whole
}
