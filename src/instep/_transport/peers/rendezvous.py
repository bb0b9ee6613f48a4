"""The ranks' first meeting, through the process group's store."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from instep._transport.peers import patience, ring
from instep._transport.peers.heartbeat import Heartbeat
from instep._utils import long_waits
from instep._utils.background import ends_within, in_background
from instep._utils.errors import MismatchError, PeerError, StallError, name_ranks
from instep._utils.user_code import user_line

Result = TypeVar("Result")
_STORE_ANSWERS_WITHIN_S = 2.0


class Rendezvous:
    """Rank 0 reads all ranks' cards and answers each, so that the store's load grows only as the ranks do.

    A store may hold keys from before a restart, so rank 0 names a new session each time. A rank
    knows that it has the live session when an answer repeats its own random mark.
    """

    def __init__(self, store: dist.Store, rank: int, names: list[int], timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._names = names
        self._timeout = timeout
        self._session_is_live = rank == 0
        self._given_up = False
        self.session = os.urandom(12).hex() if rank == 0 else ""

    @property
    def _server(self) -> dist.TCPStore | None:
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store if isinstance(store, dist.TCPStore) else None

    @property
    def store_host(self) -> str | None:
        return None if (server := self._server) is None else server.host

    def store_for(self, purpose: str) -> dist.Store:
        return dist.PrefixStore(f"instep/{self.session}/{purpose}", self._store)

    def attend(self, work: Callable[[], Result], check: Callable[[], None] | None = None) -> Result:
        """Do the work of the meeting on another thread, since any call of the store or of Gloo may block for good.

        `check` raises when a rank is lost. Without one, the ranks count heartbeats in the store.
        """
        if check is not None:
            return self._wait_for(in_background(work), check)
        heartbeat = Heartbeat(self._store, self._rank, len(self._names), self.store_host is not None)
        future = in_background(work)
        try:
            return self._wait_for(future, functools.partial(self._refuse_losses, heartbeat))
        finally:
            # After an error that only this rank has, the others must not go on waiting for it.
            heartbeat.stop(not self._given_up and isinstance(future.exception(), MismatchError | StallError | None))

    def _wait_for(self, future: Future[Result], check: Callable[[], None]) -> Result:
        try:
            while not ends_within(future, patience.SLICE_S):
                check()
        except BaseException:
            self._given_up = True
            ends_within(future, 1)  # for it to clean up
            raise
        return future.result()

    def _refuse_losses(self, heartbeat: Heartbeat) -> None:
        if heartbeat.lost is not None:
            name = self._names[heartbeat.lost]
            raise PeerError(
                f"rank {name} came to instep's first meeting, and then fell silent, while this rank waited at "
                f"{user_line()}.\nIt was killed, interrupted or frozen. Its own log has the cause. Restart the job.",
                ranks=[name],
            )
        if time.monotonic() - heartbeat.heard_at >= max(self._timeout, _STORE_ANSWERS_WITHIN_S):
            raise StallError(
                f"gave up after {self._timeout:g} s at {user_line()}: the process group's store gives no answer.\n"
                f"It usually lives on rank {self._names[0]}. Check whether that host is frozen or cut off."
            )

    def ask(self, topic: str, card: Any, answer: Callable[[list[Any]], list[Any]]) -> Any:
        """This rank's item of `answer(all cards)`. It polls, since the store's own wait is deaf to Ctrl-C."""
        mark = os.urandom(8).hex()
        try:
            if self._rank == 0:
                self._answer_all(topic, json.dumps([mark, card]), answer)
            return self._hand_in(topic, mark, card)
        except dist.DistError as error:
            raise PeerError(
                f"lost the process group's store while the ranks were meeting ({error}).\n"
                f"It usually lives on rank {self._names[0]}, whose log has the cause.",
                ranks=self._names[:1],
            ) from error

    def _key(self, topic: str, rank: int) -> str:
        return f"instep/{self.session}/{topic}/{rank}"

    def _answer_all(self, topic: str, own: str, answer: Callable[[list[Any]], list[Any]]) -> None:
        self._store.set(self._key(topic, 0), own)
        self._store.set("instep/session", self.session)
        keys = [self._key(topic, rank) for rank in range(len(self._names))]
        for _ in self._polls(topic):
            if self._store.check(keys):
                break
        marks, cards = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
        answers = [json.dumps(pair) for pair in zip(marks, answer(list(cards)), strict=True)]
        self._store.multi_set([f"{key}/answer" for key in keys], answers)  # type: ignore[attr-defined]

    def _hand_in(self, topic: str, mark: str, card: Any) -> Any:
        handed_to = self.session if self._rank == 0 else ""
        for _ in self._polls(topic):
            if not self._session_is_live and self._store.check(["instep/session"]):
                self.session = self._store.get("instep/session").decode()
            key = self._key(topic, self._rank)
            if handed_to != self.session:
                self._store.set(key, json.dumps([mark, card]))
                handed_to = self.session
            if self._store.check([f"{key}/answer"]):
                repeated, answer = json.loads(self._store.get(f"{key}/answer"))
                if repeated == mark:
                    self._session_is_live = True
                    return answer

    def _polls(self, topic: str) -> Iterator[None]:
        start, logged = time.monotonic(), False
        while True:
            yield
            waited = time.monotonic() - start
            if waited >= self._timeout or self._given_up:
                raise StallError(
                    f"gave up after {self._timeout:g} s at {user_line()}: {self._describe_absent(topic)}\n"
                    "Every rank of the process group must call instep.replicate. If that rank is only "
                    "slow, pass a longer timeout=."
                )
            if waited >= long_waits.LOG_START_AFTER_S and not logged:
                logged = True
                where = "" if (server := self._server) is None else f" The ranks meet at {server.host}:{server.port}."
                alone = " To train alone, set RANK=0 and WORLD_SIZE=1." * (topic == "devices" and self._rank == 0)
                text = self._describe_absent(topic) + where + alone
                patience.log.warning("instep: waiting at %s: %s", user_line(), text)
            time.sleep(min(0.001 + waited / 10, patience.SLICE_S))

    def _describe_absent(self, topic: str) -> str:
        size = len(self._names)
        asked = range(size) if self._rank == 0 else [0, *ring.following(self._rank, size)]
        absent = {rank for rank in asked if not self._store.check([self._key(topic, rank)])}
        if not absent and len(set(asked)) < size - 1:
            return f"a rank did not arrive. Rank {self._names[0]}'s log names it."
        # Until rank 0 has named the session, the others have nowhere to sign in.
        names = self._names[:1] if not absent or 0 in absent else [self._names[rank] for rank in absent]
        return f"{name_ranks(names)} did not arrive, and gives no answer before its first call of instep."
