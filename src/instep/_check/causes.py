"""What the checker can find, in words."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    code: str
    message: str  # `{detail}` is the probe's
    fix: str
    under_run: str = ""


_CURES = "instep run cures this."
_NO_CURE = "instep run does not cure this."
_NAMES_IT = "instep run does not cure this, but reports it."
_REWRAP = "Make the change before wrapping. Or wrap the inner module in a new DistributedDataParallel after it."
_AVERAGE = "`dist.all_reduce(p.grad); p.grad /= dist.get_world_size()` for each p."
_GATHERS = "torch.distributed.nn.functional.all_gather, or instep.gather"
_CLIP_LATER = "Clip once, just before the step: after the all-reduce, and after the last accumulated batch."

CAUSES = {
    "bypass": Cause(
        "bypassed-wrapper",
        "This call enters the model around its DistributedDataParallel wrapper, so the gradients reached the "
        "optimizer without being averaged.{detail}",
        "Call the wrapper itself, and let the model's forward() choose the method.",
        _CURES,
    ),
    "bypass of DataParallel": Cause(
        "bypassed-wrapper",
        "This call enters the model around its nn.DataParallel wrapper, so the batch is not split, and one "
        "device computes all of these gradients.{detail}",
        "Call the wrapper itself, and let the model's forward() choose the method.",
        "instep run does not cure this, but instep.DataParallel does.",
    ),
    "dropped": Cause(
        "bypassed-wrapper",
        "The model is taken out of its DistributedDataParallel wrapper{detail}, and the wrapper is dropped. So "
        "nothing averages the gradients.",
        "Keep the wrapper and train through it. Give the inner module a name of its own: `inner = model.module`.",
        _CURES,
    ),
    "untracked": Cause(
        "untracked-parameter",
        "These parameters were {detail} here, after wrapping. DDP does not average their gradients.",
        _REWRAP,
        _CURES,
    ),
    "never wrapped": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients: no DistributedDataParallel wraps these parameters.",
        f"Wrap their module in DistributedDataParallel. Or average the gradients before the step: {_AVERAGE}",
        "instep run does not cure this, but instep.replicate on that module does.",
    ),
    "in no module": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients for tensors that are in no module, which DDP does not see.",
        f"Make them parameters of the wrapped model. Or average their gradients before the step: {_AVERAGE}",
        _NAMES_IT,
    ),
    "hook": Cause(
        "unsynced-step",
        "This communication hook takes the place of DDP's all-reduce, and leaves each rank with its own gradients.",
        "Have it return a future of the all-reduced bucket, divided by the number of ranks, or drop the hook.",
        _NO_CURE,
    ),
    "summed": Cause(
        "wrong-average",
        "The ranks' gradients are summed, and never divided by the number of ranks. The step uses {detail} times "
        "the mean of what backward gave them.",
        f"Average them exactly once. DDP does that by itself; by hand it is {_AVERAGE}",
        _NO_CURE,
    ),
    "divided twice": Cause(
        "wrong-average",
        "The ranks' gradients are divided twice by the number of ranks. The step uses {detail} times the mean of "
        "what backward gave them.",
        "Divide once. DDP and ReduceOp.AVG have already done so.",
        _NO_CURE,
    ),
    "loss divided by ranks": Cause(
        "wrong-average",
        "The loss is divided by the number of ranks here, and its gradients are then averaged, which divides again.",
        "Call backward() on the undivided loss. Divide only the copy that you log.",
        _NO_CURE,
    ),
    "one rank": Cause(
        "wrong-average",
        "All ranks step on the gradients of {detail}. The others' batches are thrown away.",
        f"Average the gradients: {_AVERAGE}",
        _NO_CURE,
    ),
    "clipped early": Cause(
        "clipped-before-sync",
        "This clips each rank's own gradients, before they are averaged. One process would clip their mean.",
        _CLIP_LATER,
        "instep.replicate averages gradients before torch's own functions clip them.",
    ),
    "clipped early by hand": Cause(
        "clipped-before-sync",
        "Each rank's gradients are cut to one norm before they are averaged here. One process would clip their mean.",
        _CLIP_LATER,
        _NO_CURE,
    ),
    "gather": Cause(
        "gather-drops-gradient",
        "The loss uses other ranks' tensors from this gather, which sends no gradient back to them. So the step "
        "lacks a part of the gradient.",
        f"Use {_GATHERS}.",
        _NO_CURE,
    ),
    "no_sync": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients: the last batch before it ran under no_sync().",
        "Run the last forward and backward before each step outside no_sync(), also at the end of an epoch.",
        _CURES,
    ),
    "by hand": Cause(
        "unsynced-step",
        "This step uses gradients that were assigned by hand, which DDP does not see.",
        f"Let backward() compute them. Or average them before the step: {_AVERAGE}",
        _CURES,
    ),
    "edited": Cause(
        "unsynced-step",
        "This step uses gradients that were changed after DDP had averaged them, and not alike on all ranks.",
        f"Make the same change on every rank. Or average the gradients after it: {_AVERAGE}",
        "instep run cures this, unless the change goes through .grad.data, which it reports as drift.",
    ),
    "second backward": Cause(
        "unsynced-step",
        "This step uses the gradients of a second backward{detail}. DDP averages only the first after a forward.",
        "Sum the losses and call backward() once, or run the wrapper's forward again before each backward.",
        _CURES,
    ),
    "stale": Cause(
        "stale-optimizer",
        "These parameters are replaced here, but the optimizer that steps{detail} still holds the old ones. "
        "The new ones never learn.",
        "Build the optimizer after the replacement, or put the new parameters in its param_groups.",
        _NAMES_IT,
    ),
    "weights": Cause(
        "replica-drift",
        "After this step the weights differ between ranks, though their gradients did not.",
        "Change weights, load checkpoints and step the optimizer alike on every rank, or broadcast afterwards.",
        _NAMES_IT,
    ),
    "load": Cause(
        "replica-drift",
        "This loads {detail}, so the ranks train on from different points.",
        "Load the same checkpoint on every rank: the model, the optimizer, the scheduler and the epoch.",
        _NAMES_IT,
    ),
    "weights after join": Cause(
        "replica-drift",
        "After this step the weights differ between ranks. join() aligned them, but not the optimizers' state.",
        "Broadcast the optimizer's state after join(), or give all ranks the same number of batches.",
        _CURES,
    ),
    "rates": Cause(
        "replica-drift",
        "At this step the learning rates differ between ranks: {detail}.",
        "Step the scheduler on every rank, and average any value that it decides by.",
        _NAMES_IT,
    ),
    "different calls": Cause(
        "collective-mismatch",
        "The ranks are in different collectives, so they hang or mix unrelated tensors.\n{detail}",
        "Make the same collective calls in the same order on every rank. Evaluate on one rank through .module.",
        "instep run keeps DDP's own collectives apart from yours, and does not cure a mismatch among yours.",
    ),
    "different order": Cause(
        "collective-mismatch",
        "The ranks reduce their wrappers in different orders, so one model's gradients meet another's.\n{detail}",
        "Call the wrappers in the same order on every rank, or give each its own process group.",
        _CURES,
    ),
    "absent": Cause(
        "collective-mismatch",
        "A rank never arrives at a collective in which the others wait.\n{detail}",
        "Make the same calls on every rank. Give all the same number of batches, or train inside join().",
        _NAMES_IT,
    ),
    "unused": Cause(
        "unused-parameter",
        "This backward gives these parameters no gradient, so DDP does not finish averaging. Its next forward "
        'raises "Expected to have finished reduction".',
        "Pass find_unused_parameters=True, or freeze or remove these parameters before wrapping.",
        _CURES,
    ),
    "same order": Cause(
        "sampler-epoch",
        "This loop goes through a shuffling DistributedSampler in each epoch, and {detail}. So the order repeats.",
        "Call sampler.set_epoch(epoch) before each pass.",
        "instep run does not cure this, but instep.DistributedSampler does.",
    ),
    "same data": Cause(
        "same-data",
        "All ranks were fed identical batches, in {detail} out of as many, so they do the work of one.",
        "Give the loader a DistributedSampler, or seed the data by rank.",
        _NO_CURE,
    ),
    "same samples": Cause(
        "same-data",
        "All ranks train on the same samples, and differ only in noise: {detail}.",
        "Give the loader a DistributedSampler, or seed the data by rank.",
        _NO_CURE,
    ),
    "prefix": Cause(
        "checkpoint-prefix",
        "This load_state_dict(strict=False) loaded nothing, because of the prefix 'module.': {detail}.",
        "Save and load through ddp.module, or add or strip the prefix.",
        _NO_CURE,
    ),
}

# Where the evidence allows two readings.
NOTES = {
    "perhaps summed": Cause(
        "wrong-average",
        "The step uses the sum of the ranks' gradients, {detail} times their mean. That is right if each loss is a "
        "sum over samples, or was divided by the number of ranks.",
        f"If each loss is a plain mean, average the gradients: {_AVERAGE}",
    ),
    "divided by ranks or passes": Cause(
        "wrong-average",
        "The step uses {detail} times the mean of the ranks' gradients. Either they were divided by the number of "
        "accumulated batches, or twice by the number of ranks: the two numbers are equal.",
        "Check again with another -n, which tells them apart.",
    ),
    "loss divided": Cause(
        "wrong-average",
        "The gradients are averaged, and the loss was also divided by a number equal to that of the ranks.",
        "If that number is the world size, divide only the copy of the loss that you log.",
    ),
    "weighted": Cause(
        "wrong-average",
        "The step weighs the ranks' gradients unevenly: {detail}. That is right for weights by batch size or "
        "tokens, and wrong if each rank clips or normalises its own.",
        "Clip or normalise after the sync.",
    ),
    "not the mean": Cause(
        "wrong-average",
        "These gradients are equal on all ranks, but are not the mean of what backward gave them. Either the "
        "script edits them, as a mask or a penalty does, or the sync mixes them up.",
        "If the script edits them, check once without the edit.",
    ),
    "idle clip": Cause(
        "clipped-before-sync",
        "This clips each rank's own gradients, before they are averaged. It cut nothing in these steps.",
        "Unless it only measures the norm, move it after the sync.",
    ),
    "hook leaves apart": Cause(
        "unsynced-step",
        "This communication hook leaves the ranks with different gradients at some steps, as local SGD does.",
        "Unless that is meant, have it return a future of the all-reduced bucket, divided by the number of ranks.",
    ),
    "perhaps a gather": Cause(
        "gather-drops-gradient",
        "The loss uses tensors from this gather, and no gradient goes back to the ranks that they came from.",
        f"Unless they are meant as constants, or the loss makes up for it, use {_GATHERS}.",
    ),
    "perhaps same samples": Cause(
        "same-data",
        "The ranks may have the same samples, each with its own augmentation or noise: {detail}.",
        "Unless their batches are only laid out alike, give the loader a DistributedSampler.",
    ),
    "same noise": Cause(
        "same-noise",
        "All ranks draw the same random numbers at each step. If those are dropout masks or noise, the ranks "
        "share them, where one process would draw anew for each sample.",
        "Call torch.manual_seed(seed + rank) once the model is built.",
    ),
}
