"""Runs compare.py on two network namespaces that a slow link joins. It needs root and iproute2."""

import argparse
import os
import signal
import subprocess
from pathlib import Path

import namespaces


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to compare.py.")
    parser.add_argument("--rate", default="1gbit", help="in each direction, as tc writes it")
    args, others = parser.parse_known_args()
    if not namespaces.available():
        parser.error("cannot make network namespaces: run as root, with iproute2 installed")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` also removes the namespaces
    with namespaces.Hosts() as hosts:
        hosts.limit_rate(args.rate)
        commands = [hosts.torchrun(host, Path(__file__).with_name("compare.py"), *others) for host in range(2)]
        nodes = [subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}) for command in commands]
        try:
            raise SystemExit(max(abs(node.wait(timeout=1800)) for node in nodes))
        finally:
            for node in nodes:
                node.terminate()


if __name__ == "__main__":
    main()
