"""`gradlight selftest`: proves the kernels, the monitor, the guard and the ranks on this machine's own devices.

To check the ranks too: `torchrun --nproc-per-node 2 -m gradlight selftest`

It exits with 1 if a check fails. One that hangs or crashes prints its stack, and the rest go on in a new worker.
`--json` gives `version`, `ok`, `machine` and `checks`, each with `name`, `status` and `ranks`.
"""

import argparse
import math
import signal
import tempfile
from pathlib import Path

from gradlight.errors import UsageError
from gradlight.selftest.check import Settings
from gradlight.selftest.peers import Peers
from gradlight.selftest.report import Report
from gradlight.selftest.supervisor import run_checks
from gradlight.train.launch.world import RankEnv


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return min(seconds, 86_400)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, but is {text!r}")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gradlight selftest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), help="check only this kind of device")
    parser.add_argument("--deadline", type=_seconds, default=120.0, metavar="SECONDS", help="for each check (120)")
    options = parser.parse_args(arguments)
    env = RankEnv.detect()
    if env and env.slurm:
        raise UsageError("selftest needs torchrun's ranks. Have srun start one torchrun on each node.")
    report = Report()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too leaves a table
    try:
        with tempfile.TemporaryDirectory(prefix="gradlight-selftest-") as folder:
            settings = Settings(Path(folder), options.device, options.deadline, env if env and env.size > 1 else None)
            peers = Peers(settings)
            try:
                run_checks(settings, peers, report)
            finally:
                if peers.rank == 0:
                    print(report.as_json() if options.json else report.as_text(), flush=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    peers.leave()
    return 0 if report.ok else 1
