"""The models and training steps that the benchmarks time."""

import itertools
import random
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def stack(depth, width):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Workload:
    """`models` are built alike in every process. `step` gets them as the engine has wrapped them, and a list of
    optimizers for each.
    """

    has_unused_parameters = False

    def __init__(self, title, models, batch):
        self.title, self.models, self.batch = title, models, batch

    def step(self, models, optimizers):
        self.descend(optimizers[0], self.output(models[0]).square().mean())

    def output(self, model):
        return model(self.batch)

    @staticmethod
    def descend(optimizers, loss):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()


class Gan(Workload):
    def step(self, models, optimizers):
        (maker, critic), (real, noise) = models, self.batch
        fake = maker(noise)
        self.descend(optimizers[1], functional.softplus(torch.cat([-critic(real), critic(fake.detach())])).mean())
        self.descend(optimizers[0], functional.softplus(-critic(fake)).mean())


class Supernet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(512, 512) for _ in range(8)) for _ in range(8))
        self.paths = random.Random(0)

    def forward(self, x):
        for choices in self.layers:
            x = self.paths.choice(choices)(x).relu()
        return x


class Search(Workload):
    has_unused_parameters = True


class Lookup(Workload):
    """A model that begins with an embedding table. Each step reads other rows, which are drawn uniformly."""

    def __init__(self, title, model, normal):
        rows = next(module for module in model.modules() if isinstance(module, nn.Embedding)).num_embeddings
        ids = (torch.special.ndtr(normal) * rows).long().clamp(max=rows - 1)
        super().__init__(title, [model], itertools.cycle(ids))

    def output(self, model):
        return model(next(self.batch))


def recommender():
    return nn.Sequential(nn.Embedding(200_000, 64), nn.Flatten(), nn.Linear(8 * 64, 256), nn.ReLU(), nn.Linear(256, 1))


def encoder():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(nn.Embedding(75_000, 256), *layers)


class MiniLm(nn.Module):
    """A pretrained multilingual encoder. Its vocabulary has 96 of its 118 million weights.

    Fetch it first with `hf download`, since link.py's namespaces reach no network.
    """

    def __init__(self):
        from huggingface_hub import hf_hub_download
        from transformers import AutoModel

        super().__init__()
        name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
        folder = Path(hf_hub_download(name, "config.json", local_files_only=True)).parent
        self.encoder = AutoModel.from_pretrained(folder, add_pooling_layer=False).train()

    def forward(self, tokens):
        return self.encoder(tokens).last_hidden_state


def convnet():
    layers, channels = [], 3
    for width, stride in ((64, 1), (128, 2), (256, 2), (256, 1), (512, 2), (512, 1), (512, 2)):
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6)))


def tiny(depth):
    # Orthogonal weights keep so deep a stack from sinking into denormals, which are slow.
    layers = [nn.Linear(32, 32) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


WITH_EMBEDDINGS = {
    "recommender": lambda data: Lookup("Recommender, 200,000 x 64", recommender(), data(64, 256, 8)),
    "encoder": lambda data: Lookup("Encoder, 75,000 x 256 and 6 layers", encoder(), data(64, 4, 64)),
}
TABLE = {
    "mlp": lambda data: Workload("MLP, 6 x 1024", [stack(6, 1024)], data(64, 1024)),
    "gan": lambda data: Gan("GAN, two MLPs of 3 x 1024", [stack(3, 1024), stack(3, 1024)], data(2, 64, 1024)),
    "convnet": lambda data: Workload("ConvNet with BatchNorm", [convnet()], data(8, 3, 32, 32)),
    "transformer": lambda data: Workload("Transformer, 6 x 384", [transformer()], data(4, 64, 384)),
    "tiny": lambda data: Workload("500 tiny tensors", [tiny(250)], data(32, 32)),
    "supernet": lambda data: Search("Supernet, 8 x 8 choices of 512", [Supernet()], data(64, 512)),
    **WITH_EMBEDDINGS,
}
WORKLOADS = TABLE | {
    "minilm": lambda data: Lookup("Multilingual MiniLM", MiniLm(), data(64, 4, 64)),
    "small-mlp": lambda data: Workload("MLP, 6 x 256", [stack(6, 256)], data(64, 256)),
    "mlp-x10": lambda data: Workload("MLP, 6 x 3238", [stack(6, 3238)], data(64, 3238)),
    "tiny-x10": lambda data: Workload("5,000 tiny tensors", [tiny(2500)], data(32, 32)),
}
