"""The engine's front: the one runtime of this process, and all that the packages above may use."""

import atexit
import os

from instep._model.replica import Replica, matches
from instep._protocol.agreed import OnDrift, Options, Rule
from instep._protocol.explain import cannot_replicate
from instep._protocol.header import Kind
from instep._protocol.owners import balance
from instep._runtime.backward import shadow, skip
from instep._runtime.ending import Ended, Offer, end
from instep._runtime.guard import Guard, RanksChangedError
from instep._runtime.holdings import Holdings
from instep._runtime.installing import install, split_compiled_graphs, watch_batches, watch_loading, watch_steps
from instep._runtime.loop import Loop, Terms
from instep._runtime.part_gradients import write_refusal
from instep._runtime.process import Runtime
from instep._sync.bitwise import conditions as bitwise_conditions
from instep._sync.bitwise.loop import Bitwise
from instep._sync.group import Group, Meeting
from instep._sync.member import Reducer
from instep._sync.parts import Parts
from instep._sync.rows import any_flag, gather_numbers, gather_rows, gather_values, sum_rows
from instep._sync.sharding import trial
from instep._sync.sharding.shard import Shard, all_sharded, shard_of
from instep._sync.summing import Summing
from instep._sync.transfer import copier
from instep._sync.transfer.nests import gather_outlined
from instep._sync.transfer.whole_models import (
    Copies,
    combine_buffers,
    copy_buffers_as_stock,
    end_join,
    follow,
    heal_rounding,
    sync,
    verify,
)
from instep._transport.connect import chosen_transport
from instep._transport.default_group import Place, Seat
from instep._transport.devices import choose_devices, device_at, device_card
from instep._transport.peers.neighbours import Verdict

__all__ = ["Copies", "Group", "Kind", "Loop", "OnDrift", "Options", "Reducer", "Replica", "Rule", "Shard", "runtime"]
__all__ += ["balance", "cannot_replicate", "chosen_transport", "end_join", "follow", "gather_rows", "install"]
__all__ += ["matches", "shadow", "shard_of", "skip", "split_compiled_graphs", "sum_rows", "sync", "verify"]
__all__ += ["Ended", "Offer", "Terms", "any_flag", "end", "gather_outlined", "gather_values"]
__all__ += [
    "Bitwise",
    "Guard",
    "Holdings",
    "Meeting",
    "Parts",
    "Place",
    "RanksChangedError",
    "Seat",
    "Summing",
    "Verdict",
    "all_sharded",
    "bitwise_conditions",
    "choose_devices",
    "combine_buffers",
    "copier",
    "copy_buffers_as_stock",
    "device_at",
    "device_card",
    "gather_numbers",
    "heal_rounding",
    "trial",
    "watch_batches",
    "watch_loading",
    "watch_steps",
    "write_refusal",
]

runtime = Runtime()
atexit.register(runtime.close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=runtime.forget_in_child)
