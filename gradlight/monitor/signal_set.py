"""A run's signals: those that the user chose, and those that check-ups need."""

import functools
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
    """For each moment of one update, the signals that have a method for it, and that apply."""

    def __init__(self, signals: Sequence[Signal]) -> None:
        self._signals, self._places = signals, _overriding(tuple(map(type, signals)))
        super().__init__(dict.fromkeys(_MOMENTS - self._places.keys(), ()))

    def __missing__(self, moment: str) -> Sequence[Any]:
        signals = map(self._signals.__getitem__, self._places[moment])
        self[moment] = [signal for signal in signals if not isinstance(signal, BuiltInSignal) or signal.applies]
        return self[moment]


@functools.lru_cache(maxsize=16)
def _overriding(kinds: tuple[type[Signal], ...]) -> dict[str, list[int]]:
    """The places of the kinds that have a method of their own for each moment. Users' signals have fewer moments."""
    places = defaultdict(list)
    for (place, kind), moment in itertools.product(enumerate(kinds), _MOMENTS):
        is_able = issubclass(kind, BuiltInSignal) or hasattr(Signal, moment)
        if is_able and getattr(kind, moment) is not getattr(BuiltInSignal, moment):
            places[moment].append(place)
    return dict(places)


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
