"""`gradlight run`: runs a script as Python would, and watches what it trains.

On several ranks: `torchrun --nproc-per-node 8 -m gradlight run SCRIPT [ARGS]...`

The script keeps its arguments, `__main__`, random numbers, stdout, signals and exit status, except that `--stop-on`
gives status 3. All that gradlight says goes to stderr.

- A loop is watched from its first backward pass with a `torch.optim` optimizer, so the first update has no taps and no
  replay. Closures and pipelines are watched from the second. A Trainer gets the callbacks.
- Models are named after the script's variables. A new model with a new optimizer begins `DIR/run_2`. After a resume,
  the x-axis goes on from the optimizer's own count of steps.
- If the script uses gradlight already, its own options and folder apply.
- Not watched are ranks from `torch.multiprocessing`, what one rank trains alone, and a script with two loss scalers or
  a new optimizer every few steps. The script then runs on.

At the end, the experiments run on an early batch and on a copy of a model of up to 16 MiB, or on a larger one that the
script still holds. They give way to a hint at `gradlight check` if the forward pass writes a file, logs to a tracker,
takes over a minute, needs other ranks or has your hooks. A print to an open file and a write to a memory map are not
caught. `--experiments` runs them after the first update instead.
"""

import argparse
import contextlib
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from gradlight.cli.script_arguments import parse_with_script
from gradlight.errors import STOPPED, FindingStop
from gradlight.integrations.script.execution import execute, script_traceback
from gradlight.integrations.script.request import Request, rank, say
from gradlight.integrations.script.watcher import ScriptWatcher
from gradlight.monitor.afterwards import Afterwards


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gradlight run",
        usage="gradlight run [OPTIONS] SCRIPT [ARGS]...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--logdir", metavar="DIR", help="by default a new folder under gradlight_logs")
    parser.add_argument("--every", type=int, metavar="N", help="sample every N updates: 50, or as a Trainer logs")
    parser.add_argument("--taps", action="append", metavar="PATTERN", help="modules whose outputs' gradients to show")
    parser.add_argument("--guard", action="store_true", help="skip steps that are not finite, and save them")
    parser.add_argument(
        "--experiments", action=argparse.BooleanOptionalAction, help="run them early, or never, and not at the end"
    )
    parser.add_argument(
        "--stop-on", action="append", metavar="KIND", help=f"certain, any or a kind: exit with {STOPPED}"
    )
    options = parse_with_script(parser, arguments, "run")
    if options.every is not None and options.every < 1:
        parser.error(f"--every must be at least 1, but got {options.every}.")
    if "" in (options.logdir, *(options.taps or ())):
        parser.error("--logdir and --taps must not be empty.")
    if options.logdir and os.path.isfile(options.logdir):
        parser.error(f"--logdir must be a folder, but {options.logdir!r} is a file.")
    if options.stop_on:
        from gradlight.checks.registry import stop_kinds

        try:
            options.stop_on = stop_kinds(kind for word in options.stop_on for kind in word.split(","))
        except ValueError as error:
            parser.error(str(error))
    return options


def _hide_our_frames(error: BaseException) -> None:
    """Python is about to print this error's traceback, which should begin in the script."""
    show, trace = sys.excepthook, script_traceback(error)
    sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(trace), trace)


def _report(folder: str) -> None:
    from gradlight.reports.terminal import show_if_any

    with contextlib.redirect_stdout(sys.stderr):
        show_if_any(folder)
    say(f"for more, run `gradlight report {shlex.quote(folder)}` or `tensorboard --logdir {shlex.quote(folder)}`")


def main(arguments: list[str]) -> int:
    options, process = _parse(arguments), os.getpid()
    script, *rest = options.script
    name = f"{Path(script).stem}/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
    logdir = options.logdir or f"gradlight_logs/{name}"
    logdir = logdir if "://" in logdir else os.path.abspath(logdir)  # the script may change its working folder
    given: dict[str, Any] = {"every_n_steps": options.every, "taps": options.taps, "experiments": options.experiments}
    given["stop_on"] = options.stop_on
    request = Request(logdir, {key: value for key, value in given.items() if value}, options.guard)
    flags = arguments[: len(arguments) - len(options.script)]
    watcher = ScriptWatcher(request, ["-m", "gradlight", "run", f"--logdir={logdir}", *flags])
    afterwards = None if options.experiments is False else Afterwards()
    failure: BaseException | None = None
    try:
        execute(script, rest)
    except FindingStop:
        pass
    except BaseException as error:
        failure = None if isinstance(error, SystemExit) and not error.code else error
        if failure is None and watcher.has_stopped:
            return STOPPED
        _hide_our_frames(error)
        raise
    finally:
        if os.getpid() == process:  # a child that the script forked may leave this way too
            watcher.close(failure)
            if afterwards:
                afterwards.close(run=failure is None)
            for folder in dict.fromkeys([*request.folders, *watcher.written]) if rank() == 0 else ():
                with contextlib.suppress(Exception):  # the exit status is the script's
                    _report(folder)
    return STOPPED if watcher.has_stopped else 0
