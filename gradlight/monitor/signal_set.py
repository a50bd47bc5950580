"""A run's signals: those that the user chose, and those that check-ups need."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradlight.checks.registry import built_in_checks, built_in_probes
from gradlight.diff.fingerprints.signal import Fingerprints
from gradlight.events.tags import SIGNAL_STATISTICS, STATISTICS
from gradlight.monitor.cadence import Plan
from gradlight.monitor.checkup import Probes
from gradlight.monitor.options import SIGNALS, Options
from gradlight.signals.base import BuiltInSignal, Context
from gradlight.signals.signal import Signal
from gradlight.signals.strays import StrayGradients
from gradlight.signals.units import Units

_MOMENTS = {name for name in dir(BuiltInSignal) if callable(getattr(BuiltInSignal, name)) and name[0] != "_"}


class Hearing(dict[str, Sequence[Any]]):
    """For each moment of one update, the signals to tell of it. Whether one applies is asked when it first comes.

    Args:
        able: what `overriding` gives for the update's signals.
    """

    def __init__(self, able: dict[str, list[Signal]]) -> None:
        super().__init__(dict.fromkeys(_MOMENTS - able.keys(), ()))
        self._able = able

    def __missing__(self, moment: str) -> Sequence[Any]:
        self[moment] = [each for each in self._able[moment] if not isinstance(each, BuiltInSignal) or each.applies]
        return self[moment]


def overriding(signals: Sequence[Signal]) -> dict[str, list[Signal]]:
    """The signals that have a method of their own for each moment. Users' signals have fewer moments."""
    able = defaultdict(list)
    for signal, moment in itertools.product(signals, _MOMENTS):
        has_moment = isinstance(signal, BuiltInSignal) or hasattr(Signal, moment)
        if has_moment and getattr(type(signal), moment) is not getattr(BuiltInSignal, moment):
            able[moment].append(signal)
    return dict(able)


class SignalSet:
    """A built-in signal exists once, however many want it."""

    def __init__(self, context: Context, options: Options) -> None:
        self._context, self._made = context, dict[type[BuiltInSignal], BuiltInSignal]()
        self.chosen = [self._one(SIGNALS[each]) if isinstance(each, str) else each for each in options.signals]
        self.chosen += [self._one(kind) for each in tuple(self._made.values()) for kind in each.includes]
        for signal in self.chosen:
            if isinstance(signal, BuiltInSignal):
                signal.chosen = True
        probes = [*built_in_probes(), *built_in_checks(), *options.checks]
        self.probes, wanted = Probes(context, probes), {Fingerprints.name}.union(*(probe.signals for probe in probes))
        kinds = [kind for name, kind in (SIGNALS | {Units.name: Units}).items() if name in wanted]
        self.of_checkups = [*map(self._one, kinds), self.probes, self._one(StrayGradients)] if options.diagnose else []
        needed = [self._one(kind) for each in self.chosen if isinstance(each, BuiltInSignal) for kind in each.needs]
        self._of_samples = [*needed, *self.chosen, *([self._one(StrayGradients)] if options.diagnose else [])]

    def _one(self, kind: type[BuiltInSignal]) -> BuiltInSignal:
        if kind not in self._made:
            self._made[kind] = kind(self._context)
        return self._made[kind]

    def active(self, plan: Plan) -> list[Signal]:
        wanted = [*(self._of_samples if plan.sampled else ()), *(self.of_checkups if plan.checkup else ())]
        wanted += [self._one(SIGNALS[name]) for name in ("updates", "attention") if plan.trouble]
        return list({id(signal): signal for signal in wanted}.values())

    def rows_of(self, tags: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The family and the name of those tags that are a built-in signal's own, and that the map can show."""
        families = {family for signal in self._made.values() for family in signal.families}
        for tag in tags:
            head, _, name = tag.partition("/")
            family, _, statistic = head.partition("_")
            if family in families and statistic in (*STATISTICS, *SIGNAL_STATISTICS):
                yield family, name
