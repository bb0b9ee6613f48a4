"""The text of every finding and note."""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    """One kind of finding or note. Several causes may have the same public code."""

    code: str
    message: str  # `{detail}` is filled in from the symptom
    fix: str
    under_run: str = ""  # what `instep run` does about it


_CURES = "instep run cures this."
_NO_CURE = "instep run does not cure this."
_NAMES_IT = "instep run does not cure this, but reports it."
_REWRAP = "Make the change before wrapping. Or wrap the inner module in a new DistributedDataParallel after it."
_AVERAGE = "`dist.all_reduce(p.grad); p.grad /= dist.get_world_size()` for each p."
_GATHERS = "instep.gather(x), which sends each rank its gradients, also under DDP"
_SET_EPOCH = "sampler.set_epoch(epoch) before each pass"
_SHARD_THE_DATA = (
    "Give the loader a DistributedSampler, with the same seed and the same dataset on every rank, and call "
    f"{_SET_EPOCH}."
)
_BY_A_LOCAL_METRIC = (
    "This scheduler decides by a value that differs between ranks ({detail}). So they will lower the learning "
    "rate at different times, and their weights will diverge."
)
_OWN_SEED = "Call torch.manual_seed(seed + rank) once the model is built and the data is split."
_ONE_WRITER = "Write it on rank 0 alone, or put the rank in its name."
_BARRIER = "Call dist.barrier() on every rank, after the write and before the read."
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
        f"Wrap their module in DistributedDataParallel. Or average the gradients before the step: {_AVERAGE} "
        "If each rank is meant to have its own, as with a head that is sharded by class, leave them as they are.",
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
        "This loss was divided by the number of ranks, and its gradients are then averaged, which divides again.",
        "Call backward() on the undivided loss. Divide only the copy that you log. If the divisor is a constant that "
        "only happens to equal the number of ranks, change nothing.",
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
        "lacks some of the gradient.",
        f"Use {_GATHERS}.",
        _NO_CURE,
    ),
    "no_sync": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients: the last batch before it ran under no_sync().",
        "Run the last forward and backward before each step outside no_sync(), also at the end of an epoch. If this "
        "is local SGD, raise --steps until the check sees the weights averaged.",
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
        "The learning rates come to differ between ranks: {detail}.",
        "Step the scheduler on every rank, and average any value that it decides by.",
        _NAMES_IT,
    ),
    "different calls": Cause(
        "collective-mismatch",
        "The ranks are in different collectives, so they hang or mix unrelated tensors.\n{detail}",
        "Make the same collective calls in the same order on every rank.",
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
        "Make the same collective calls on every rank.",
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
        "This loop iterates over a shuffling DistributedSampler in each epoch, and {detail}. So the order repeats.",
        f"Call {_SET_EPOCH}.",
        "instep run does not cure this, but instep.DistributedSampler does.",
    ),
    "same data": Cause(
        "same-data",
        "All ranks got the same batch in every call ({detail}), so they do the work of one.",
        f"{_SHARD_THE_DATA} If you draw batches at random instead, give each rank's generator its own seed.",
        _NO_CURE,
    ),
    "same samples": Cause(
        "same-data",
        "All ranks train on the same samples, and differ only in noise: {detail}.",
        _SHARD_THE_DATA,
        _NO_CURE,
    ),
    "overlap by sampler": Cause(
        "same-data",
        "This makes each rank shuffle in its own way before it takes its shard. So in each epoch another rank also "
        "trains on {detail}, and some samples go to nobody.",
        "Give DistributedSampler the same seed and the same epoch on every rank. It splits the samples by itself.",
        _NO_CURE,
    ),
    "overlap by split": Cause(
        "same-data",
        "This chooses samples in its own way on each rank, so the shards overlap: another rank also trains on "
        "{detail}. If it splits off a validation set, other ranks train on that too.",
        "Split alike on every rank, with `generator=torch.Generator().manual_seed(0)`. Then let one "
        "DistributedSampler shard the samples.",
        _NO_CURE,
    ),
    "one shard": Cause(
        "same-data",
        "This sampler gives every rank the same shard, so they do the work of one, and never see any other samples.",
        "Leave out its rank and num_replicas, or pass dist.get_rank() and dist.get_world_size(), never the local ones.",
        _NO_CURE,
    ),
    "never read": Cause(
        "lost-samples",
        "The ranks together read only {detail} in an epoch. This sampler shards them, and so does something else.",
        "Shard them once. Drop this sampler if accelerator.prepare, or a slice by rank, does so already.",
        _NO_CURE,
    ),
    "each worker": Cause(
        "same-data",
        "Each worker of this loader reads the same stream, so its samples are repeated: another also gave {detail}.",
        "In the dataset's __iter__, take only this worker's shard, by torch.utils.data.get_worker_info().",
        "instep run does not cure this, but instep.Batches does.",
    ),
    "one noise": Cause(
        "same-noise",
        "All ranks mix the same noise into different samples, where one process would draw anew for each: {detail}.",
        _OWN_SEED,
        "instep run does not cure this, but instep.Batches does.",
    ),
    "own shard": Cause(
        "unreduced-metric",
        "Each rank evaluates only {detail} here, and the ranks exchange none of the results. So any figure from this "
        "loop is that of one rank's shard.",
        "Add up the totals and the counts with dist.all_reduce before you use them.",
        "instep run does not cure this, but batch.map does.",
    ),
    "one device": Cause(
        "same-device",
        "Every rank asks for GPU {detail} here, so all of a host's ranks share that one.",
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, and name no fixed GPU.',
        "instep run does not cure this, but instep.init does.",
    ),
    "one file": Cause(
        "shared-file",
        "Several ranks write {detail} here at the same time, which can leave it damaged.",
        _ONE_WRITER,
        "instep run does not cure this, but instep.save does.",
    ),
    "early read": Cause(
        "shared-file",
        "This reads {detail} while another rank may still be writing it: no collective comes between the two.",
        _BARRIER,
        _NO_CURE,
    ),
    "unequal gather": Cause(
        "collective-mismatch",
        "The ranks bring tensors of different sizes to this gather, which needs one size on all.\n{detail}",
        "Gather the sizes first, pad each tensor to the largest, and cut the padding off afterwards.",
        "instep run does not cure this, but instep.gather takes unequal sizes.",
    ),
    "one stream": Cause(
        "same-data",
        "The ranks draw the same sequence of batches, a few steps apart: another rank also trains on {detail}.",
        "Draw the batches from a generator that is seeded by rank. Or shard a dataset with a DistributedSampler, "
        f"and call {_SET_EPOCH}.",
        _NO_CURE,
    ),
    "parameter order": Cause(
        "parameter-order",
        "The ranks made these parameters in different orders. DDP pairs them by position, so it mixes {detail}.",
        "Make them in one order on every rank. A set's order differs between processes, so loop over sorted(names).",
        _NAMES_IT,
    ),
    "local metric": Cause(
        "replica-drift",
        _BY_A_LOCAL_METRIC,
        "Average the value over the ranks before this call: `dist.all_reduce(value); value /= dist.get_world_size()`.",
        _NAMES_IT,
    ),
    "local metric in Lightning": Cause(
        "replica-drift",
        _BY_A_LOCAL_METRIC,
        "Log the value that the scheduler monitors with `self.log(name, value, sync_dist=True)`, which averages it.",
        _NAMES_IT,
    ),
    "stops alone": Cause(
        "collective-mismatch",
        "Here one rank stops while another goes on, and then waits for it for ever{detail}",
        "Decide on a value that is the same on every rank: all-reduce the metric first, or broadcast rank 0's choice.",
        _NAMES_IT,
    ),
    "local stop": Cause(
        "collective-mismatch",
        "This stops by a value that differs between ranks ({detail}). In some epoch one rank will stop alone, and "
        "the others will wait for it for ever.",
        "Decide on a value that is the same on every rank: all-reduce the metric first, or broadcast rank 0's choice.",
        _NAMES_IT,
    ),
    "skips alone": Cause(
        "collective-mismatch",
        "Here one rank skips a batch that another trains on. It then makes fewer backward passes, and the other "
        "waits for it in the end{detail}",
        "Skip on all ranks or on none: all-reduce the flag with ReduceOp.MAX, and then decide by it.",
        "Call instep.skip() on the rank that leaves out the batch.",
    ),
    "unequal shards": Cause(
        "collective-mismatch",
        "This loop runs more often on one rank than on another, so the one with more is left waiting{detail}",
        "Give every rank the same number of batches, as DistributedSampler does, or train inside `with ddp.join():`.",
        "instep run does not cure this, but instep.Batches does.",
    ),
    "evaluates alone": Cause(
        "collective-mismatch",
        "Only some ranks evaluate through the wrapper here. Its forward pass broadcasts the buffers, so it waits for "
        "the others.\n{detail}",
        "Evaluate on one rank through .module, or through the wrapper on every rank.",
        _CURES,
    ),
    "prefix": Cause(
        "checkpoint-prefix",
        "This load_state_dict(strict=False) loaded nothing, because of the prefix 'module.': {detail}.",
        "Save and load through ddp.module, or add or strip the prefix.",
        _NO_CURE,
    ),
}

# For evidence that can be read in two ways. A note leaves the exit status as it is.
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
    "local SGD": Cause(
        "unsynced-step",
        "Each rank steps on its own gradients, and the script then averages the weights, as local SGD does. That is "
        "not what one process would compute.",
        "If that is meant, change nothing. Under instep run, put optimizer.step() inside no_sync() too, or a wrapped "
        "model's gradients are averaged at each step.",
    ),
    "perhaps a gather": Cause(
        "gather-drops-gradient",
        "The loss uses tensors from this gather, and no gradient goes back to the ranks that they came from.",
        f"Unless they are meant as constants, or the loss makes up for it, use {_GATHERS}.",
    ),
    "perhaps same samples": Cause(
        "same-data",
        "The ranks may have the same samples, each with its own augmentation or noise: {detail}.",
        f"Unless their batches are only laid out alike: {_SHARD_THE_DATA}",
    ),
    "whole dataset": Cause(
        "same-data",
        "Every rank reads the whole dataset here, each in its own order. So one epoch shows the model each "
        "sample once for every rank.",
        f"Unless that is meant: {_SHARD_THE_DATA}",
    ),
    "perhaps sharded": Cause(
        "unsynced-step",
        "Each rank steps on its own weights and gradients for these parameters. That is right if they are sharded on "
        "purpose, as a head with some classes on each rank is. It is wrong if they are meant to be copies.",
        "If they are copies, wrap their module in DistributedDataParallel. If they are shards, change nothing.",
    ),
    "local buffer": Cause(
        "local-buffer",
        "Each rank updates these buffers from its own data, and DDP then overwrites them with rank 0's. So the "
        "other ranks' updates are lost.",
        "Unless rank 0's data is enough for them, all-reduce the statistics before the update.",
    ),
    "uneven counts": Cause(
        "wrong-average",
        "Each rank's loss is a mean over its own number of tokens or samples ({detail} in one batch), and the ranks "
        "then count alike. One process would count each token alike.",
        "Sum the loss, all-reduce the count, and call backward() on `total * world_size / count`.",
    ),
    "same noise": Cause(
        "same-noise",
        "All ranks draw the same random numbers at each step. If those are dropout masks or noise, the ranks "
        "share them, where one process would draw anew for each sample.",
        _OWN_SEED,
    ),
    "perhaps one file": Cause(
        "shared-file",
        "Several ranks write {detail} here at the same time, so one's text overwrites another's.",
        _ONE_WRITER,
    ),
    "perhaps early read": Cause(
        "shared-file",
        "This reads {detail} after another rank has written it, and only a sleep comes between.",
        _BARRIER,
    ),
}
