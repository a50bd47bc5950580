"""`gradlight train`, which is also `python train.py`."""

from gradlight.cli.job import Job
from gradlight.cli.program import Program


def _fit(job: Job) -> int:
    from gradlight.cli.fit import fit  # a process that only starts ranks never pays for importing Lightning

    return fit(job)


def main(arguments: list[str]) -> int:
    return Program("train", arguments, _fit).run()
