"""Finds the other ranks, waits for them, and explains why one does not come.

A lost rank is detected in two ways, which work at different times:

- `monitor` asks the other ranks over TCP (`liveness`), and only once a wait has become long. It uses no store, since
  the store often lives on rank 0, and a call to it cannot be cancelled when that very rank is stuck. A refused
  connection proves a death at once, and a live rank can reply with its stack.
- `heartbeat` counts beats in the store, for processes that do not know each other's ports: the ranks during the
  rendezvous, and the processes of a job under `--survive`, which come and go. It takes seconds to notice a loss, and
  cannot tell a dead process from a frozen one.
"""
