"""The parts of tests/run_gpu_suite.py.

    host.py     finds the GPUs, tries NCCL, and says how many tests can run at once
    order.py    says which tests come first
    workers.py  starts several pytest processes, and ends them when the time is up
    plugin.py   runs in each of them: takes the next test that no other has taken, and records its result
    report.py   reads the records, and gives the report and the exit status

The workers share their list through files, and not through pytest-xdist, which a GPU host may lack. That also keeps
the order exact, and the results of a worker that is killed.
"""
