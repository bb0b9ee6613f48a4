"""The loop over a batch's parts, done again by the survivors until all of them hold the whole batch's gradient."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Generator
from typing import Any

import torch

from instep._base.errors import PeerError
from instep._runtime import Kind, RanksChangedError, runtime
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.redo import Before

_DOING = "the loop over a batch's parts"


class PartsLoop:
    def __init__(self, membership: Membership, operations: Operations) -> None:
        self._membership, self._operations, self._group = membership, operations, operations.group
        self.is_running = False
        self._has_inner_loop = False
        # The generation at a batch's first loop, and at its first that did not train.
        self._first_loops: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._rollouts: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._graphs_from: int | None = None  # the generation at the first `map` since the last step that may have one

    def note_step(self) -> None:
        self._graphs_from = None

    def note_inner_loop(self) -> None:
        self._has_inner_loop = True

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        """A lost rank is not raised here. The loop's last meeting finds it again, when the body has ended."""
        if not self.is_running:
            if self._graphs_from not in (None, self._membership.generation):
                self._membership.give_up("the ranks changed between batch.map and the backward pass through its result")
            return backward()
        try:
            return backward()
        except PeerError:
            if not self._membership.has_loss:
                raise
            return None

    def go_through(
        self,
        batch: object,
        parts: Callable[[], Generator[Any, None, None]],
        news: Callable[[], list[Any]],
        is_owned: bool,
    ) -> Generator[Any, None, Any]:
        """Give the parts, and at the end all ranks' `news`, unless none has any."""
        operations, activity = self._operations, runtime.passes.activity
        before, unshared = [Before(replica) for replica in self._group.replicas], operations.own_work.unshared()
        self._first_loops.setdefault(batch, self._membership.generation)
        self._has_inner_loop = has_given = False
        with operations.inside(), self._running(batch, activity, is_owned):
            while True:
                if self._rollouts.get(batch, self._membership.generation) != self._membership.generation:
                    self._membership.give_up("a rank was lost with what an earlier pass had made of its parts")
                try:
                    with contextlib.closing(parts()) as own:
                        for part in own:
                            has_given = True
                            yield part
                    operations.own_work.note_parts_ended()
                    return operations.note_done(self._close(news()))
                except PeerError as error:
                    if not self._membership.has_loss:
                        raise
                    if has_given and runtime.passes.activity == activity and not is_owned:
                        unshared = "its share of a pass that does not train"
                    if self._has_inner_loop:
                        unshared = "its parts of another batch"
                    with contextlib.suppress(RanksChangedError):
                        return operations.recover(error, _DOING, unshared)
                for model in before:
                    model.put_back()
                self._membership.start_sums_afresh()

    @contextlib.contextmanager
    def _running(self, batch: object, activity: int, is_owned: bool) -> Generator[None, None, None]:
        self.is_running = True
        try:
            yield
        except GeneratorExit:
            has_changed = self._membership.has_loss or self._first_loops[batch] != self._membership.generation
            if has_changed and runtime.passes.activity != activity:
                # An error may be leaving the loop, and would go unheard if the process ended here.
                self._operations.give_up_at_next("a rank was lost, and the loop over the parts was left before its end")
            else:
                self._note_end(batch, activity, is_owned)
            raise
        finally:
            self.is_running = False
        self._note_end(batch, activity, is_owned)

    def _note_end(self, batch: object, activity: int, is_owned: bool) -> None:
        has_trained = runtime.passes.activity != activity
        if is_owned and not has_trained:
            if torch.is_grad_enabled() and self._graphs_from is None:
                self._graphs_from = self._membership.generation
            self._operations.own_work.note_buffers_combined()
            return
        if not has_trained:
            self._rollouts.setdefault(batch, self._membership.generation)
        self._operations.own_work.note_loop(has_trained)

    def _close(self, news: list[Any]) -> list[Any]:
        """Only a rank that holds the whole mean comes here. So if any rank gets past it, all have that mean."""
        with self._group.operation():
            doing, number = f"the end of {_DOING}", self._operations.done + 1
            meeting = self._group.meet_at(Kind.END_OF_PARTS, doing, "all", flag=any(news), count=number)
            return self._group.control.gather(news) if meeting.decision.tally.flag else []
