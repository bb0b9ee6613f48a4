"""`Batch`, whose methods run this rank's parts and return the whole batch's result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from instep._parts.backward import checked_options
from instep._parts.batch_pass import BatchPass
from instep._parts.lightning import refuse_automatic_optimization
from instep._parts.misuse import OpaqueBatch
from instep._parts.part import Collated
from instep._parts.rank_parts import RankParts
from instep._torch.autograd import disable_compile
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError


class Batch(OpaqueBatch):
    """One global batch, as a loop over `instep.Batches` gives it. Import the class for type annotations only.

    A rank holds only some of the batch's [parts](../concepts/parts.md), which are microbatches. So you do not unpack a
    batch, but pass `backward` or `map` a function of one part. Each rank runs it on its own parts, and every rank gets
    the whole batch's result.

    If the samples are tuples or lists, the function gets one argument for each column. Otherwise it gets one argument.
    It must be pure, which means that its result must not depend on what another part has left behind. An exception in
    it is raised on every rank.

    Attributes:
        index (int): The number of batches before this one in its epoch, also after a resume.
        size (int): The number of its samples, on all ranks together.

    Examples:
        ```python
        import instep
        import torch

        def describe(batch: instep.Batch) -> str:
            return f"batch {batch.index} at step {batch.step} has {batch.size} samples"

        job = instep.init(seed=0)
        for batch in instep.Batches(torch.arange(6), batch_size=6):
            job.print(describe(batch))  # prints: batch 0 at step 0 has 6 samples
        ```
    """

    def __init__(self, own: RankParts) -> None:
        self.index, self.size = own.index, own.size
        self._own, self._in_a_pass = own, [own]

    @disable_compile
    def backward(
        self,
        function: Callable[..., Any],
        reduction: Literal["mean", "sum"] = "mean",
        *,
        inputs: Tensor | Iterable[Tensor] | None = None,
        scaler: Any = None,
    ) -> Any:
        """Add the gradient of the whole batch's loss to `.grad`, and return that loss. Collective.

        This does the forward and backward pass of each part, the gradient accumulation, and the all-reduce.

        Args:
            function: Takes one part, and returns its loss. It may instead return `(loss, outputs)`, or `None`, which
                counts as a loss of zero.
            reduction: Whether that loss is the `"mean"` or the `"sum"` over the part. A mean must be over the part's
                samples, unless `Batches` has a `count=`.
            inputs: The only tensors that are to get a gradient, as in `Tensor.backward`. They need not be replicated.
            scaler: A `GradScaler`. It scales the gradient, and not the loss that is returned.

        Returns:
            The whole batch's loss, detached, and the same on every rank. If the function returns `(loss, outputs)`, so
            does this, with the outputs detached and joined as by `map`.

        Raises:
            InstepError: The function is not pure, or its loss is not of the kind that `reduction` says.
            PeerError: The function has failed on another rank. The error is also an instance of that exception's class.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            model = instep.replicate(torch.nn.Linear(1, 1).to(job.device))
            data = torch.tensor([[1.0], [2.0], [3.0], [6.0]])
            for batch in instep.Batches(data, batch_size=4, parts=2, device=job.device):
                loss = batch.backward(lambda x: model(x).mean())
                job.print(model.weight.grad.item())  # prints: 3.0
            ```
        """
        options = checked_options(reduction, inputs, scaler)
        refuse_automatic_optimization(options)
        return BatchPass(self._in_a_pass, self._running_data, function, options).run()

    @disable_compile
    def map(self, function: Callable[..., Any], *, recompute: bool = False) -> Any:
        """Run a function on each part, and return all parts' results, joined in the batch's order. Collective.

        Use it to evaluate, and for a loss that needs the whole batch, such as a contrastive one. Gradients flow back
        through the result as in one process.

        Args:
            function: Takes one part, and returns tensors, numbers or strings, in any nesting, or `None`.
            recompute: Whether to keep no activations, and run each part again in the backward pass, as GradCache does.
                A loss over the whole batch then needs the memory of one part, and its gradient stays the same.

        Returns:
            The same result on every rank. Tensors, arrays and lists are concatenated. A number, a string or a scalar
            tensor gives one entry for each part. Tuples, dicts and dataclasses are joined item by item.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            for batch in instep.Batches(torch.arange(5), batch_size=5, parts=2):
                squares, sizes = batch.map(lambda x: (x * x, len(x)))
                job.print(squares.tolist(), sizes)  # prints: [0, 1, 4, 9, 16] [3, 2]
            ```
        """
        if not isinstance(recompute, bool):
            raise ArgumentTypeError(f"recompute is a {type(recompute).__name__}.\nPass True or False.")
        recomputes = recompute and torch.is_grad_enabled()
        return BatchPass(self._in_a_pass, self._running_data, function, None, recomputes).run()

    def zip(self, *others: Batch) -> Batch:
        """Pair this batch with others, so that one function gets a part of each. Not collective.

        Args:
            *others: Batches of other `instep.Batches`. Each must have as many parts as this one.

        Returns:
            A batch whose function gets one argument for each batch, which are their parts with the same number. The
            losses are weighted as this batch's are. Running it counts as using all of the batches.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            labelled = instep.Batches(torch.arange(4), batch_size=4, parts=2)
            unlabelled = instep.Batches(torch.arange(6), batch_size=6, parts=2)
            for a, b in zip(labelled, unlabelled):
                job.print(a.zip(b).map(lambda x, u: f"{len(x)}+{len(u)}"))  # prints: ['2+3', '2+3']
            ```
        """
        return _Zipped([self, *others])

    def _running_data(self) -> Collated:
        return self._own.running_data()

    @property
    def step(self) -> int:
        """The number of batches before this one, over all epochs."""
        return self._own.context.step_of(self.index)

    @property
    def part(self) -> int:
        """The number of the running part, from 0. Use it only inside the function of `backward` or `map`."""
        return self._own.running_part("part").part.key[-1]

    @property
    def rows(self) -> slice:
        """The running part's slice of the whole batch, as `map` joins it. Use it only inside a part's function.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            weights = torch.tensor([10, 20, 30, 40])  # one for each sample of the batch
            for batch in instep.Batches(torch.arange(4), batch_size=4, parts=2):
                job.print(batch.map(lambda x: x * weights[batch.rows]).tolist())  # prints: [0, 20, 60, 120]
            ```
        """
        part, start, _ = self._own.running_part("rows")
        return slice(start, start + len(part.samples))

    @property
    def indices(self) -> list[Any]:
        """The dataset's indices of the running part's samples. Use it only inside a part's function.

        The samples of a stream have no indices, so there it raises.

        Examples:
            ```python
            import instep

            job = instep.init(seed=0)
            for batch in instep.Batches(["a", "b", "c"], batch_size=3, parts=2):
                job.print(batch.map(lambda _: (batch.part, batch.indices)))  # prints: ([0, 1], [0, 1, 2])
            ```
        """
        if not self._own.context.has_indices:
            raise InstepError("the samples of a stream have no indices.\nLet each of its items carry an id.")
        return list(self._own.running_part("indices").part.samples)

    @property
    def count(self) -> float:
        """The total of `count=` over all ranks' parts, such as the batch's tokens. Its first use is collective.

        Without `count=`, it is the number of samples.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init(seed=0)
            tokens = torch.tensor([[5, 7, 0], [4, 0, 0]])  # 0 is padding
            for batch in instep.Batches(tokens, batch_size=2, count=lambda part: (part != 0).sum()):
                job.print(batch.count)  # prints: 3
            ```
        """
        return self._own.count()


class _Zipped(Batch):
    """The result of `Batch.zip`. Its attributes are those of its first batch."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        for each in batches:
            if not isinstance(each, Batch):
                raise ArgumentTypeError(f"batch.zip got a {type(each).__name__}.\nPass a batch of instep.Batches.")
            if each._own.context.ranks != batches[0]._own.context.ranks:
                raise ArgumentError("batch.zip got batches that different ranks share.\nUse one process_group for all.")
        super().__init__(batches[0]._own)
        self._batches = batches
        self._in_a_pass = list(dict.fromkeys(own for each in batches for own in each._in_a_pass))

    def _running_data(self) -> Collated:
        return Collated(tuple(each._running_data().data for each in self._batches), is_arguments=True)
