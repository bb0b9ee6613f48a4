"""`instep run --survive`: a job that continues when it loses a rank, and lets the rank's replacement join.

Torchrun's workers are *supervisors*, which each fork one rank and restart it. The *roster* is one value in a
`TCPStore` that lists the job's processes, of which those that train are its *members*. Each change of the members
starts a new *generation*, which has a process group of its own. The *initial ranks* start the job together, from the
checkpoint. A *joining rank* starts while the job runs, and gets the live state from rank 0.

When a rank is lost:

1. Its supervisor takes it off the roster. If its whole host is silent, the others do so when its *lease* expires.
2. A thread of each survivor sees that, and makes the rank's collectives raise `PeerError`.
3. The survivors regroup: they make a new default process group. No weight is copied.
4. They compare how many collective operations each has finished. One that is behind takes the result of one that is
   ahead. Otherwise all repeat the operation, which for a batch means that they divide its parts again.
5. If something that only the lost rank had is still needed, all ranks restart from the checkpoint instead.

When a rank joins:

1. It runs the script alone, in a process group of one, and waits in `instep.load`.
2. Between two batches the members regroup with it, and rank 0 sends it what `instep.save` would write.
3. It runs on to its first batch, where the members wait for it, and all regroup once more.
4. After its first steps all ranks compare their state, which shows whether the script resumes correctly.

Processes      host.py             `instep run` on one host: opens the store, and runs torchrun
               supervisor.py       forks a rank, and forks it again if restart_policy.py allows
               rank_main.py        waits for the initial ranks, and runs the script
Who belongs    roster.py           the roster, and its atomic updates
               lease.py            heartbeats, and the thread that polls the roster
               membership.py       notices a lost rank, and regroups
In a rank      manager.py          the engine's entry points into this package. Start reading here
A lost rank    operations.py       finishes or repeats a collective operation; parts_loop.py does so for a batch
               local_state.py      knows whether a lost rank had something that cannot be computed again
A joining rank setup_phase.py      the rank and world size that the script sees before its first batch
               state_transfer.py   collects and loads the live state; batch_positions.py adds the other `Batches`
Checks         refusals.py         refuses scripts that could not survive
               identity.py         keeps out hosts and ranks that run other code
"""
