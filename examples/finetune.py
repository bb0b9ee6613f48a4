"""Fine-tunes a Hugging Face language model with LoRA, so that it describes Python's functions.

The text is the docstrings of Python's standard library. Stop it, and start it again on any number of ranks.

torchrun --nproc-per-node 2 examples/finetune.py
"""

import argparse
import builtins
import functools
import inspect
import itertools
import math
import operator
import random
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import instep

IGNORE = -100  # the label that Hugging Face's losses leave out
MAX_TOKENS, WARM_UP_STEPS, SAVE_EVERY = 32, 5, 20


def load_pairs():
    """Return (prompt, answer) pairs, in the same order on every rank. Put your own data here."""
    pairs = []
    for owner in (builtins, math, operator, str, bytes, list, dict, set, int, float):
        for name, member in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_") and (text := inspect.getdoc(member)):
                lines = [line for line in text.splitlines() if line and f"{name}(" not in line]
                pairs += [(f"Python's {owner.__name__}.{name}:", f" {line}") for line in lines[:1]]
    random.Random(0).shuffle(pairs)
    return pairs


def encode(tokenizer, prompt, answer):
    """Tokenize one pair. Only the answer's tokens are labels."""
    prompt, answer = tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)
    answer = [*answer, tokenizer.eos_token_id]
    return {"input_ids": (prompt + answer)[:MAX_TOKENS], "labels": ([IGNORE] * len(prompt) + answer)[:MAX_TOKENS]}


def count_labels(part):
    """Count what the model's loss is a mean over. It shifts the labels by one, so the first is never predicted."""
    return (part["labels"][:, 1:] != IGNORE).sum()


def load_model(name, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    is_gpt2 = model.config.model_type == "gpt2"  # whose linear layers store their weights transposed
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=is_gpt2
    )
    return peft.get_peft_model(model, lora).to(device).train()  # from_pretrained leaves dropout off


@torch.no_grad()
def evaluate(model, held_out):
    """Return the mean loss of a held-out token."""
    model.eval()
    total = count = 0
    for batch in held_out:
        # The mean of a part with no labels is NaN.
        sums = batch.map(lambda part: torch.where((n := count_labels(part)) > 0, n * model(**part).loss, 0))
        total, count = total + sums.sum().item(), count + batch.count
    model.train()
    return total / count


def train(job, model, batches, autocast, steps, folder):
    """Train up to step `steps`, from the checkpoint if there is one. Return False if the job was asked to stop."""
    adapter = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(adapter.values(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    state = {**adapter, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}  # no frozen weights
    instep.load(folder / "checkpoint.pt", missing_ok=True, **state)

    # Both start at the checkpoint's step. `purge_step` hides what a killed run has logged after that.
    bar = tqdm(initial=batches.step, total=steps, unit="step", disable=job.rank != 0)
    writer = SummaryWriter(folder / "tensorboard", purge_step=batches.step) if job.rank == 0 else None
    must_stop = False
    while batches.step < steps and not must_stop:
        for batch in itertools.islice(batches, steps - batches.step):
            optimizer.zero_grad()
            with autocast():
                loss = batch.backward(lambda part: model(**part).loss)
            torch.nn.utils.clip_grad_norm_(adapter.values(), 1.0)
            optimizer.step()
            scheduler.step()

            if writer:  # the loss is the whole batch's already
                writer.add_scalar("loss", loss, batch.step)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
            must_stop = job.stop_requested()
            if must_stop or batches.step % SAVE_EVERY == 0 or batches.step == steps:
                if writer:
                    writer.flush()
                instep.save(folder / "checkpoint.pt", **state)
            if must_stop:
                break
    bar.close()
    if writer:
        writer.close()
    return not must_stop


def export(model, tokenizer, prompt, folder):
    """Print a sample, and write the adapter and the merged model. One rank alone may call this."""
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**inputs, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    tokenizer.save_pretrained(folder / "merged")


def main(arguments):
    job = instep.init(seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = instep.replicate(load_model(arguments.model, job.device))
    uses_bfloat16 = job.device.type != "cpu" if arguments.bfloat16 is None else arguments.bfloat16
    autocast = functools.partial(torch.autocast, job.device.type, torch.bfloat16, enabled=uses_bfloat16)

    pairs = load_pairs()
    samples = [encode(tokenizer, *pair) for pair in pairs]
    # The collator pads each part to its own longest sample, and pads the labels with IGNORE.
    options = {
        "collate_fn": transformers.DataCollatorForSeq2Seq(tokenizer),
        "count": count_labels,
        "device": job.device,
    }
    batches = instep.Batches(samples[16:], batch_size=8, parts=4, shuffle=True, **options)
    held_out = instep.Batches(samples[:16], batch_size=16, parts=4, **options)

    if train(job, model, batches, autocast, arguments.steps, arguments.output):
        job.print(f"held-out loss after {batches.step} steps: {evaluate(model, held_out):.3f}")
        instep.release(model)  # since rank 0 alone is about to merge the adapter into its weights
        if job.rank == 0:
            export(model, tokenizer, pairs[0][0], arguments.output)


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=30, help="the step at which to end, counted over all runs")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="for the checkpoint, logs and model")
    parser.add_argument("--bfloat16", action=argparse.BooleanOptionalAction, help="by default, only on an accelerator")
    return parser.parse_args(words)


if __name__ == "__main__":
    main(parse())
