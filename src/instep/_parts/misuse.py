"""The errors for code that takes `Batches` for a dataset, or a `Batch` for its data, as trainers do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from instep._utils.errors import ArgumentTypeError, InstepError

_IN_A_TRAINER = """In Lightning, set self.automatic_optimization = False and call batch.backward in training_step.
transformers.Trainer runs its own backward passes and cannot take instep.Batches.
Give it the dataset, or write the loop yourself."""

NO_DATASET = f"""instep.Batches cannot be indexed, since it is a loader and no dataset.
Loop over it in place of a DataLoader, with `for batch in batches`. Its samples are in batches.dataset.
{_IN_A_TRAINER}"""

_HOW_TO_USE = f"""Give it a function of one part. In place of
    x, y = batch
    F.cross_entropy(model(x), y).backward()
write
    loss = batch.backward(lambda x, y: F.cross_entropy(model(x), y))
To evaluate, use batch.map(function). For the parts of two batches side by side, use a.zip(b).
batch.size counts the samples, and instep.Batches(..., device=) moves them. Lightning's self.log needs batch_size=.
{_IN_A_TRAINER}"""

_NO_DATA = f"""a batch cannot be iterated over or unpacked, indexed, or passed to a model.
Each rank has only some of its parts.
{_HOW_TO_USE}"""


class _BatchAttributeError(InstepError, AttributeError):
    """An `AttributeError`, so that `hasattr(batch, "to")` is false, and frameworks leave the batch as it is."""


class OpaqueBatch:
    """The base class of `Batch`. Each of Python's and torch's ways to read an object's data raises the same error."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise ArgumentTypeError(_NO_DATA)

    # `**batch` looks for `keys`, and would hide an error from `__getattr__`.
    __iter__ = __len__ = __getitem__ = __setitem__ = __contains__ = keys = _refuse

    def __bool__(self) -> bool:  # or Python would ask `__len__`
        return True

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(_NO_DATA)

    if not TYPE_CHECKING:  # so that a type checker still reports unknown attributes

        def __getattr__(self, name):
            # Python also comes here if a property has raised an AttributeError, as the user's `count=` may. Show that.
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)
            raise _BatchAttributeError(
                f"a batch has no attribute {name!r}, since it is not the data itself.\n{_HOW_TO_USE}"
            )
