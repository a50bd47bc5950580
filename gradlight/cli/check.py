"""`gradlight check`: all checks and experiments on a script's first updates, or on a layout of `train.py`.

On several ranks: `torchrun --nproc-per-node 8 -m gradlight check SCRIPT [ARGS]...`

A script takes 21 updates, with `torch.compile` off. The exit status is 0 for no finding, 1 for a finding, and 2 if it
could not be checked. torchrun exits with 1 for any but 0.

A real run's files are kept. What the script writes over an existing file goes to a scratch folder, new files are
deleted at the end, the frameworks' savers do nothing, and no `finally` block or exit handler runs. Not covered are a
file over 256 MiB that is opened to append or update, `os.open` without truncation, native code such as h5py's, shell
commands and remote stores.

With overrides, one step runs in float64 on that layout, with its own devices and backend, and again on one process with
the batches concatenated along dimension 0. Dropout and BatchNorm are in eval mode. A gradient that is off by over 1e-6
fails the command, and so does a finding of the experiments.
"""

import argparse
import functools
import os
import sys
import tempfile
from typing import TYPE_CHECKING, NoReturn

from gradlight.cli.script_arguments import parse_with_script
from gradlight.integrations.script.execution import execute, script_traceback
from gradlight.integrations.script.script_check import ScriptCheck

if TYPE_CHECKING:
    from gradlight.train.job import Job

UPDATES = 21  # the last of them has a check-up
_OWN_FLAGS = ("-h", "--help", "--updates", "--ignore", "--verbose", "--")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gradlight check",
        usage="gradlight check [--updates N] [--ignore KIND]... [--verbose] SCRIPT [ARGS]...\n"
        "       gradlight check [OVERRIDES]...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--updates", type=int, default=UPDATES, metavar="N", help=f"how many to watch: {UPDATES}")
    parser.add_argument("--ignore", action="append", default=[], metavar="KIND", help="leave a kind out")
    parser.add_argument("--verbose", action="store_true", help="say what was checked, and why the rest was not")
    options = parse_with_script(parser, arguments, "check")
    if options.updates < 2:
        parser.error(f"--updates must be at least 2, but got {options.updates}.")
    if options.ignore:
        from gradlight.checks.registry import known_kinds

        try:
            known_kinds(options.ignore)
        except ValueError as error:
            parser.error(str(error))
    return options


def _show(folder: str, verbose: bool) -> bool:
    from gradlight.reports.terminal import show_verdict

    return show_verdict(folder, verbose)


def _check_script(arguments: list[str]) -> NoReturn:
    options = _parse(arguments)
    flags = arguments[: len(arguments) - len(options.script)]
    show = functools.partial(_show, verbose=options.verbose)
    check = ScriptCheck(options.updates, options.ignore, ["-m", "gradlight", "check", *flags], show)
    try:
        execute(options.script[0], options.script[1:])
    except SystemExit as stop:
        check.end(stop if stop.code else None)
    except Exception as error:
        sys.excepthook(type(error), error.with_traceback(trace := script_traceback(error)), trace)
        check.end(error)
    check.end(None)


def _prove(job: "Job") -> int:
    from gradlight.train.proof import prove

    return prove(job)


def main(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "="
    # An override has an equals sign or begins with a tilde, and Hydra's own flags are the other ones.
    is_hydras = first.partition("=")[0] not in _OWN_FLAGS and (first.startswith(("-", "~")) or "=" in first)
    if os.path.isfile(first) or not is_hydras:
        _check_script(arguments)
    from gradlight.train.program import Program

    with tempfile.TemporaryDirectory(prefix="gradlight-check-") as folder:
        return Program("check", [f"hydra.run.dir='{folder}'", *arguments], _prove).run()
