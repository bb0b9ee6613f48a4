"""examples/finetune.py ends as plain PyTorch does in one process, resumes, and exports a model that loads."""

import importlib
import itertools
import os
import re
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

import instep
from support.ranks import DIED, alone, launch, run
from support.scripts import ROOT, finish, torchrun

SCRIPT = ROOT / "examples/finetune.py"


@pytest.fixture(scope="module")
def example():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")  # once, and not in each rank
        exec(compile(SCRIPT.read_text(), SCRIPT, "exec"), names := {"__name__": "finetune"})
    return names


@pytest.fixture
def tiny(example, in_a_folder):
    """Save a tiny GPT-2 without dropout, and a tokenizer of words, in the folder "tiny"."""

    def save(_):
        import tokenizers

        torch.set_default_dtype(torch.float32)
        transformers, splitter = example["transformers"], tokenizers.pre_tokenizers.Whitespace()
        words = {word for pair in example["load_pairs"]() for word, _ in splitter.pre_tokenize_str("".join(pair))}
        vocabulary = {word: index for index, word in enumerate(["<end>", *sorted(words)])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
        tokenizer.pre_tokenizer = splitter
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("tiny")
        sizes = {"vocab_size": len(vocabulary), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
        zeros = dict.fromkeys(["bos_token_id", "eos_token_id"], 0)
        zeros |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **zeros)).save_pretrained("tiny")

    alone(save)


def start(example, *words):
    torch.set_default_dtype(torch.float32)
    example["main"](example["parse"](["--model=tiny", *words]))


def signal_at_step(step, number):
    steps = itertools.count(1)
    register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), number) if next(steps) == step else None)


def adapter_in(folder):
    return {name: each for name, each in torch.load(f"{folder}/checkpoint.pt").items() if "lora" in name}


def logged(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(each.step, each.value) for each in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("loss")]


def in_plain_pytorch(example, steps):
    """Train on the example's batches, a sample at a time and without padding. Return the model and the losses."""
    torch.set_default_dtype(torch.float32)
    instep.init(seed=0)
    model, losses = example["load_model"]("tiny", "cpu"), []
    tokenizer = example["transformers"].AutoTokenizer.from_pretrained("tiny")
    samples = [example["encode"](tokenizer, *pair) for pair in example["load_pairs"]()[16:]]
    order = instep.Batches(torch.arange(len(samples)), 8, shuffle=True)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for step, batch in zip(range(steps), order, strict=False):
        rows = [samples[index] for index in batch.map(lambda indices: indices)]
        logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
        loss = F.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"][1:]]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 0.2 + 0.8 * step / 5)
        optimizer.step()
        losses.append((step, loss.item()))
    return model, losses


def test_a_job_that_is_stopped_and_resumed_ends_as_plain_pytorch_does(example, tiny, capfd):
    def stopped(job):
        if job.rank == 1:
            signal_at_step(3, signal.SIGTERM)
        start(example, "--steps=7")

    run(stopped, 2)
    assert not Path("finetuned/merged").exists()
    capfd.readouterr()
    run(lambda _: start(example, "--steps=7"), 3)
    assert re.findall(r"(\d+)/7 \[", capfd.readouterr().err)[0] == "3"

    def compare(_):
        model, losses = in_plain_pytorch(example, 7)
        expected = {name: each for name, each in model.named_parameters() if each.requires_grad}
        torch.testing.assert_close(adapter_in("finetuned"), expected, rtol=0, atol=2e-6)
        torch.testing.assert_close(logged("finetuned"), losses, rtol=0, atol=1e-5)
        load, text = example["transformers"].AutoModelForCausalLM.from_pretrained, torch.arange(9)[None]
        for exported in (
            load("finetuned/merged"),
            example["peft"].PeftModel.from_pretrained(load("tiny"), "finetuned/adapter"),
        ):
            torch.testing.assert_close(exported(text).logits, model(text).logits)
        assert not torch.allclose(load("tiny")(text).logits, model(text).logits, atol=1e-4)

    alone(compare)


@pytest.mark.slow
def test_after_a_kill_each_step_is_logged_once_also_in_bfloat16_and_over_an_epochs_end(example, tiny):
    def killed(_):
        signal_at_step(35, signal.SIGKILL)
        start(example, "--steps=50", "--bfloat16")

    assert launch(killed, 1) == [DIED]
    run(lambda _: start(example, "--steps=50", "--bfloat16"), 2)
    run(lambda _: start(example, "--steps=50", "--output=float32"), 1)
    half, full = alone(lambda _: (logged("finetuned"), logged("float32")))
    assert [step for step, _ in half] == list(range(50)) and half != full
    torch.testing.assert_close(half, full, rtol=0, atol=0.05)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_distilgpt2_learns_and_resumes_on_two_ranks(tmp_path):
    def printed(launcher, *words, downloads=False):
        network = {"RES_OPTIONS": ""} if downloads else {"HF_HUB_OFFLINE": "1"}  # conftest.py turns name lookups off
        output = finish([*launcher, SCRIPT, *words], cwd=tmp_path, limit=280, **network)
        return re.search(r"held-out loss after \d+ steps: (\S+)\n(Python's .*)", output).groups()

    early, _ = printed([sys.executable], "--steps=2", downloads=True)
    resumed = printed(torchrun(2), "--steps=5")
    whole = printed([sys.executable], "--steps=5", "--output=whole")
    assert float(resumed[0]) == pytest.approx(float(whole[0]), abs=0.0015) and resumed[1] == whole[1]
    assert float(resumed[0]) < float(early) - 0.1
    torch.testing.assert_close(adapter_in(tmp_path / "finetuned"), adapter_in(tmp_path / "whole"), rtol=0, atol=1e-4)
