"""Prints the manual's API page from the docstrings. `make docs` puts it in docs/api.md."""

import importlib
import inspect
import re
import textwrap

import gradlight as gl
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import RunData
from gradlight.comm.scope import Scope
from gradlight.integrations.plain.watch import Watch
from gradlight.model.operations import Call
from gradlight.signals.recording import CheckStep
from gradlight.signals.signal import Step

OPENING = """\
# API

Look up a name or a command here. `make docs` generates this page from the docstrings, as `help` shows them.
`gradlight COMMAND --help` lists a command's options, and `gl.__version__` is the version.

These names, the [tags](monitoring.md#what-a-number-means), the config keys and the commands keep working in later
releases. Submodules are private, except where a shipped config names one as a `_target_`."""

# A name that `gl` lacks is of a class whose objects gradlight hands to you. After a colon come the methods to show.
SECTIONS = {
    "Watch a run": "GradientMonitor watch Watch:batch,log,close TransformersCallback GradientGuard replay terms",
    "Read a run": "report findings Finding read read_frame",
    "Measure": "tap Tap record summarize Summary:merge Signal:on_forward,on_gradient,before_update,after_update "
    "Step:optimizer,parameters,add",
    "Prove and check": "check_model check_gradients backward_graph "
    "Check:on_batch,on_call,before_backward,on_step,judge,finding Call CheckStep:record RunData:last,all,require",
    "Change gradients": "rewrite straight_through gradient_scale State GradientRules include_dir "
    + " ".join(f"rules.{name}" for name in gl.rules.__all__),
    "Send between ranks": "cross_rank Scope:join,grad,relay send recv exchange ring_shift CommError rank_local "
    "GridStrategy PipelineModule:layers,loss,split_batch",
}
HANDED_OVER = {each.__name__: each for each in (Watch, Finding, Step, Call, CheckStep, RunData, Scope)}
COMMANDS = ("run", "check", "report", "diff", "replay", "selftest", "train")


def signature(function) -> str:
    """With no annotations, which are long and differ between versions of Python."""
    if isinstance(function, property) or (inspect.isclass(function) and not inspect.isfunction(function.__init__)):
        return ""
    own = inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in own if each.name != "self"]))


def markdown(docstring: str | None) -> str:
    """The entries under `Args:` and `Attributes:` become list items."""

    def items(found: re.Match[str]) -> str:
        entries = re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(found[2]))
        return f"{found[1]}:\n\n" + re.sub(r"(?m)^ +", "  ", entries)

    return re.sub(r"(?m)^(Args|Attributes):\n((?: +.*\n?)+)", items, inspect.cleandoc(docstring or ""))


def entry(description: str) -> str:
    name, _, methods = description.partition(":")
    value = HANDED_OVER.get(name) or getattr(gl.rules if "." in name else gl, name.removeprefix("rules."))
    parts = [f"### `{name}`", markdown(value.__doc__)]
    if name not in HANDED_OVER and (arguments := signature(value)):
        parts.insert(1, f"`gl.{name}{arguments}`")
    for method in filter(None, methods.split(",")):
        member = getattr(value, method)
        parts.append(f"**`.{method}{signature(member)}`** {markdown(inspect.getdoc(member))}".strip())
    return "\n\n".join(parts)


def page() -> str:
    parts = [OPENING]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    parts.append("## Commands")
    for command in COMMANDS:
        parts += [f"### `gradlight {command}`", markdown(importlib.import_module(f"gradlight.cli.{command}").__doc__)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
