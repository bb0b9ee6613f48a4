"""Shards an optimizer's state and work over the ranks, for `instep.shard`, as ZeRO's first stage does."""
