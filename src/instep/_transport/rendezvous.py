"""The ranks' first meeting, through the process group's store."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from instep._errors import PeerError, StallError, name_ranks
from instep._source import user_line
from instep._transport import waiting


class Rendezvous:
    """A store may hold keys from before a restart, so rank 0 names a new session each time.

    A rank knows that it has the live session when the roster holds its own card, which is new too.
    """

    def __init__(self, store: dist.Store, rank: int, names: list[int], timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._names = names
        self._timeout = timeout
        self.session = os.urandom(12).hex() if rank == 0 else ""

    def store_for(self, purpose: str) -> dist.Store:
        return dist.PrefixStore(f"instep/{self.session}/{purpose}", self._store)

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Each rank's value. It polls, since the store's own wait is deaf to Ctrl-C and names nobody."""
        card = json.dumps([os.urandom(8).hex(), value])
        try:
            cards = self._collect(topic, card) if self._rank == 0 else self._hand_in(topic, card)
        except dist.DistError as error:
            raise PeerError(
                f"lost the process group's store while the ranks were meeting ({error}).\n"
                f"It usually lives on rank {self._names[0]}, whose log has the cause."
            ) from error
        return [json.loads(text)[1] for text in cards]

    def _key(self, topic: str, rank: int | str) -> str:
        return f"instep/{self.session}/{topic}/{rank}"

    def _collect(self, topic: str, card: str) -> list[str]:
        self._store.set(self._key(topic, 0), card)
        self._store.set("instep/session", self.session)
        keys = [self._key(topic, rank) for rank in range(len(self._names))]
        for _ in self._polls(topic):
            if self._store.check(keys):
                break
        cards = [text.decode() for text in self._store.multi_get(keys)]
        self._store.set(self._key(topic, "roster"), json.dumps(cards))
        return cards

    def _hand_in(self, topic: str, card: str) -> list[str]:
        handed_to = ""
        for _ in self._polls(topic):
            if not self._store.check(["instep/session"]):
                continue
            self.session = self._store.get("instep/session").decode()
            if handed_to != self.session:
                self._store.set(self._key(topic, self._rank), card)
                handed_to = self.session
            if self._store.check([self._key(topic, "roster")]):
                cards: list[str] = json.loads(self._store.get(self._key(topic, "roster")))
                if card in cards:
                    break
        return cards

    def _polls(self, topic: str) -> Iterator[None]:
        start, logged = time.monotonic(), False
        while True:
            yield
            waited = time.monotonic() - start
            if waited >= self._timeout:
                raise StallError(
                    f"gave up after {self._timeout:g} s at {user_line()}: {self._describe_absent(topic)}\n"
                    "Every rank of the process group must call instep.replicate. If that rank is only "
                    "slow, pass a longer timeout=."
                )
            if waited >= waiting.LOG_AFTER_S and not logged:
                logged = True
                waiting.log.warning("instep: waiting at %s: %s", user_line(), self._describe_absent(topic))
            time.sleep(min(0.001 + waited / 10, waiting.SLICE_S))

    def _describe_absent(self, topic: str) -> str:
        absent = [n for rank, n in enumerate(self._names) if not self._store.check([self._key(topic, rank)])]
        # Until rank 0 has named the session, the others have nowhere to sign in.
        absent = self._names[:1] if not absent or self._names[0] in absent else absent
        return f"{name_ranks(absent)} did not arrive, and gives no answer before its first call of instep."
