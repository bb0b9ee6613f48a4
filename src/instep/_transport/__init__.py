"""Moves headers and tensors between ranks. A transport knows tensors, never modules.

- `connect` makes a `Transport`: a control plane for headers and small values, and a data plane for tensors.
- `c10d` implements both planes with `torch.distributed`, and `shm` with shared memory.
- `peers` has the rendezvous, every wait for another rank, and the detection of dead and stuck ranks.

Here `rank` is a process's index in its process group. Messages show its `global_rank`, the index in the whole job.
"""
