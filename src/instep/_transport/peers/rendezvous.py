"""The rendezvous: how the ranks exchange values through the process group's store, before they are connected."""

from __future__ import annotations

import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from instep._transport.peers import ring
from instep._transport.peers.heartbeat import Heartbeats
from instep._transport.peers.waiting import POLL_S, log
from instep._utils import long_waits
from instep._utils.background import finishes_within, in_background
from instep._utils.errors import MismatchError, PeerError, StallError, format_ranks
from instep._utils.user_code import user_line

T = TypeVar("T")
_MIN_STORE_TIMEOUT_S = 2.0
_BEAT_EVERY_S = 0.5
_LOST_AFTER_BEATS = 12
_WATCHED_RANKS = 3  # that follow this one. Every rank watches rank 0 as well


class Rendezvous:
    """Exchanges values through a store. Rank 0 reads all values and replies to each, so the load is linear in ranks.

    A store may hold keys from before a restart, so rank 0 makes up a new session id each time. Another rank knows
    that it has read the current id when a reply repeats the random nonce that it sent.
    """

    def __init__(self, store: dist.Store, rank: int, global_ranks: list[int], timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._global_ranks = global_ranks
        self._timeout = timeout
        self._session_is_current = rank == 0
        self._is_cancelled = False
        self.session = os.urandom(12).hex() if rank == 0 else ""

    @property
    def _tcp_store(self) -> dist.TCPStore | None:
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store if isinstance(store, dist.TCPStore) else None

    @property
    def store_host(self) -> str | None:
        return None if (store := self._tcp_store) is None else store.host

    def store_for(self, purpose: str) -> dist.Store:
        """Return a view of the store whose keys are private to this session and purpose."""
        return dist.PrefixStore(f"instep/{self.session}/{purpose}", self._store)

    def run(self, work: Callable[[], T], check: Callable[[], None] | None = None) -> T:
        """Run `work` on another thread and return its result, since any call of the store or of Gloo may block forever.

        `check` is called meanwhile, and raises when a rank is lost. Without one, the ranks watch heartbeats.
        """
        if check is not None:
            return self._wait_for(in_background(work), check)
        watchdog = _RendezvousWatchdog(self._store, self._rank, len(self._global_ranks), self.store_host is not None)
        future = in_background(work)
        try:
            return self._wait_for(future, functools.partial(self._raise_if_lost, watchdog))
        finally:
            # After an error that only this rank has, it must count as lost, or the others would go on waiting for it.
            all_end_alike = not self._is_cancelled and isinstance(future.exception(), MismatchError | StallError | None)
            watchdog.stop(signs_out=all_end_alike)

    def _wait_for(self, future: Future[T], check: Callable[[], None]) -> T:
        try:
            while not finishes_within(future, POLL_S):
                check()
        except BaseException:
            self._is_cancelled = True
            finishes_within(future, 1)  # lets the work clean up
            raise
        return future.result()

    def _raise_if_lost(self, watchdog: _RendezvousWatchdog) -> None:
        if watchdog.lost_rank is not None:
            lost = self._global_ranks[watchdog.lost_rank]
            raise PeerError(
                f"rank {lost} came to instep's rendezvous, and then fell silent, while this rank waited at "
                f"{user_line()}.\nIt was killed, interrupted or frozen. Its own log has the cause. Restart the job.",
                ranks=[lost],
            )
        if time.monotonic() - watchdog.store_answered_at >= max(self._timeout, _MIN_STORE_TIMEOUT_S):
            raise StallError(
                f"gave up after {self._timeout:g} s at {user_line()}: the process group's store gives no answer.\n"
                f"It usually lives on rank {self._global_ranks[0]}. Check whether that host is frozen or cut off."
            )

    def exchange(self, topic: str, value: Any, make_replies: Callable[[list[Any]], list[Any]]) -> Any:
        """Send a JSON value to rank 0, and return this rank's item of `make_replies(all ranks' values)`. Collective."""
        nonce = os.urandom(8).hex()
        request = json.dumps([nonce, value])
        try:
            if self._rank == 0:
                self._reply_to_all(topic, request, make_replies)
            return self._await_reply(topic, nonce, request)
        except dist.DistError as error:
            raise PeerError(
                f"lost the process group's store during the rendezvous ({error}).\n"
                f"It usually lives on rank {self._global_ranks[0]}, whose log has the cause.",
                ranks=self._global_ranks[:1],
            ) from error

    def _key(self, topic: str, rank: int) -> str:
        return f"instep/{self.session}/{topic}/{rank}"

    def _reply_to_all(self, topic: str, own_request: str, make_replies: Callable[[list[Any]], list[Any]]) -> None:
        self._store.set(self._key(topic, 0), own_request)
        self._store.set("instep/session", self.session)
        keys = [self._key(topic, rank) for rank in range(len(self._global_ranks))]
        for _ in self._polls(topic):
            if self._store.check(keys):
                break
        nonces, values = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
        replies = [json.dumps(pair) for pair in zip(nonces, make_replies(list(values)), strict=True)]
        self._store.multi_set([f"{key}/answer" for key in keys], replies)  # type: ignore[attr-defined]

    def _await_reply(self, topic: str, nonce: str, request: str) -> Any:
        """Send the request, again whenever the session id changes, and return the reply that has this nonce."""
        sent_in_session = self.session if self._rank == 0 else ""
        for _ in self._polls(topic):
            if not self._session_is_current and self._store.check(["instep/session"]):
                self.session = self._store.get("instep/session").decode()
            key = self._key(topic, self._rank)
            if sent_in_session != self.session:
                self._store.set(key, request)
                sent_in_session = self.session
            if self._store.check([f"{key}/answer"]):
                repeated_nonce, reply = json.loads(self._store.get(f"{key}/answer"))
                if repeated_nonce == nonce:
                    self._session_is_current = True
                    return reply

    def _polls(self, topic: str) -> Iterator[None]:
        """Yield at growing intervals, and raise at the timeout. The store's own `wait` cannot be interrupted."""
        start, has_logged = time.monotonic(), False
        while True:
            yield
            waited = time.monotonic() - start
            if waited >= self._timeout or self._is_cancelled:
                raise StallError(
                    f"gave up after {self._timeout:g} s at {user_line()}: {self._describe_absent(topic)}\n"
                    "Every rank of the process group must call instep.replicate. If that rank is only "
                    "slow, pass a longer timeout=."
                )
            if waited >= long_waits.LOG_START_AFTER_S and not has_logged:
                has_logged = True
                self._log_wait(topic)
            time.sleep(min(0.001 + waited / 10, POLL_S))

    def _log_wait(self, topic: str) -> None:
        text = self._describe_absent(topic)
        if (store := self._tcp_store) is not None:
            text += f" The ranks meet at {store.host}:{store.port}."
        if topic == "devices" and self._rank == 0:  # the first exchange when instep itself starts the process group
            text += " To train alone, set RANK=0 and WORLD_SIZE=1."
        log.warning("instep: waiting at %s: %s", user_line(), text)

    def _describe_absent(self, topic: str) -> str:
        world_size, first = len(self._global_ranks), self._global_ranks[0]
        checked = range(world_size) if self._rank == 0 else [0, *ring.following(self._rank, world_size)]
        absent = {rank for rank in checked if not self._store.check([self._key(topic, rank)])}
        if not absent and len(set(checked)) < world_size - 1:
            return f"a rank did not arrive. Rank {first}'s log names it."
        # Until rank 0 has published the session id, the others have nowhere to send their requests.
        blamed = [first] if not absent or 0 in absent else [self._global_ranks[rank] for rank in absent]
        return f"{format_ranks(blamed)} did not arrive, and gives no answer before its first call of instep."


class _RendezvousWatchdog:
    """A thread that beats for this rank and watches a few others, while no liveness port is known yet.

    The rank that notices a loss writes it to the key "lost", where all ranks find it.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, needs_own_connection: bool) -> None:
        self.lost_rank: int | None = None
        self.store_answered_at = time.monotonic()
        self._store: Any = store
        self._needs_own_connection = needs_own_connection
        self._name = str(rank)
        self._watched = [str(other) for other in {0, *ring.following(rank, world_size)[:_WATCHED_RANKS]} - {rank}]
        # Torchrun may keep its store across a restart, with the last counters of the ranks that died.
        self._prefix = f"instep/watchdog/{world_size}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        self._stopped, self._signs_out = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="instep-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, signs_out: bool) -> None:
        """Stop beating. Unless this rank signs out, the others will count it as lost."""
        self._signs_out = signs_out
        self._stopped.set()
        self._thread.join(1)

    def _run(self) -> None:
        try:
            # A connection to a TCPStore serves one call at a time, and Gloo blocks in it.
            store = dist.PrefixStore(self._prefix, self._store.clone() if self._needs_own_connection else self._store)
            heartbeats = Heartbeats(store)
            while True:
                heartbeats.beat(self._name)
                self.store_answered_at = time.monotonic()
                if self._stopped.wait(_BEAT_EVERY_S):
                    break
                self._check_others(store, heartbeats)
            if self._signs_out:
                heartbeats.sign_out(self._name)
        except dist.DistError:
            pass  # the rendezvous reports a lost store through its own calls

    def _check_others(self, store: dist.Store, heartbeats: Heartbeats) -> None:
        for name, status in heartbeats.check(self._watched).items():
            if status.missed == _LOST_AFTER_BEATS:
                store.set("lost", f"{name} {status.beats}")
        if store.check(["lost"]):
            lost, last_beats = map(int, store.get("lost").split())
            if heartbeats.beats(str(lost)) == last_beats:  # otherwise the key is left from an earlier rendezvous
                self.lost_rank = lost
