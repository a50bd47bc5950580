"""On rank 0: turns all ranks' samples into one record, and writes it with what is needed to read it."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradlight.checks.base import part_name as part_of
from gradlight.checks.finding import Finding
from gradlight.course.vitals import Vitals
from gradlight.engine.engine import READING, Engine
from gradlight.events import encoding, history, tags
from gradlight.events.records import Checkup
from gradlight.events.text import Place, listed
from gradlight.monitor.cadence import Plan
from gradlight.monitor.collector import CLIPPED_NORM, LOSS_AND_RATE
from gradlight.monitor.live import LiveFindings
from gradlight.monitor.options import Options
from gradlight.monitor.signal_set import SignalSet
from gradlight.monitor.step_record import StepRecord, encoded_histograms, encoded_scalars
from gradlight.monitor.trouble import Trouble
from gradlight.signals.base import BuiltInSignal, norms, part_name
from gradlight.signals.sample import PUBLIC, Family, HostSample
from gradlight.signals.signal import Signal
from gradlight.stats.columns import COUNT
from gradlight.stats.summary import Table

log = logging.getLogger(__name__)

TAPS, CHECKUPS = "the tapping of gradients", "the writing of check-ups"
# What one rank failed to measure is left out for all, as the rest would pass for the whole.
_FAMILIES_OF = {READING: ("grad", "clipped", "optimizers"), CLIPPED_NORM: ("clipped",), LOSS_AND_RATE: ("loss", "lr")}
RECENT_LOSSES = 16  # updates whose losses a check-up averages, as one batch's is noisy
SAMPLES_FOR_A_TAP = 20  # a mixture's expert, or any branch, may stay idle for some steps


class Published(NamedTuple):
    """What all ranks learn of a measured update."""

    record: StepRecord | None  # None for a check-up between two sampled steps
    findings: list[Finding]


class Progress(NamedTuple):
    updates: int  # since this run began or was resumed
    passes: int  # backward passes that the monitor has heard of
    evaluated: int  # updates that were followed by an evaluation
    regular: bool  # whether this is a check-up that writes tags, so that a resume leaves the curves as they would be


class RecordMaker:
    def __init__(self, engine: Engine, signals: SignalSet, options: Options, on_new: Callable[[Finding], None]) -> None:
        self._engine, self._layout, self._signals, self._ignore = engine, engine.loop.layout, signals, options.ignore
        self._described: dict[Family, set[str]] = defaultdict(set)
        self._last_known: dict[Family, Any] = {}
        self._samples, self._withheld = 0, False
        self._losses = deque[tuple[int, float]](maxlen=1000)  # since the last check-up
        self._silent_taps: dict[str, bool] = {}
        self._live = LiveFindings(engine, options.checks, on_new, on=options.diagnose and self._layout.rank == 0)
        self._trouble = Trouble(engine) if options.follows_course else None

    def record(self, step: int, plan: Plan, progress: Progress, ranks: list[HostSample]) -> Published:
        merged = self._merged(ranks)
        families = {key[1]: table for key, table in merged.tables.items() if key[:1] == (PUBLIC,)}
        grads = _with_strays(merged)
        chosen = self._scalars(self._signals.chosen, merged) if plan.sampled else {}
        extra = [
            s for s in self._signals.of_checkups if s.families and not (plan.sampled and s in self._signals.chosen)
        ]
        checkup_scalars = self._scalars(extra, merged) if progress.regular else {}
        names = {family: list(table.keys) for family, table in families.items() if plan.sampled}
        for family, name in self._signals.rows_of([*chosen, *checkup_scalars]):
            names.setdefault(family, []).append(name)
        self._write_manifest(
            step, merged, ranks, grads, {family: list(dict.fromkeys(own)) for family, own in names.items()}
        )
        record = None
        if plan.sampled:
            families = {"grad": grads.only(merged.names.get("rows", ())), "tap": merged.table("tap")} | families
            if not plan.histograms:
                families = {family: Table(table.keys, table.rows) for family, table in families.items()}
            record = StepRecord(step, families, self._overview(merged) | chosen)
            self._write_record(record)
            self._note_silent_taps(merged)
        for signal in self._signals.active(plan):
            if isinstance(signal, BuiltInSignal):
                self._engine.safety.call(part_name(signal), self._write_notes, step, signal, merged, ranks)
        checkup = None
        if plan.checkup:
            checkup = self._engine.safety.call(CHECKUPS, self._checkup, step, progress, merged, ranks)
            if checkup_scalars:
                self._engine.events.write(encoding.event(step, encoding.exact_scalars(checkup_scalars)), evidence=False)
        if self._trouble and (plan.checkup or plan.trouble):
            self._engine.safety.call(part_of("divergence"), self._trouble.look, step, merged)
        return Published(record, self._live.update(step, record, checkup, self._has_news()))

    def _has_news(self) -> bool:
        if self._trouble and self._trouble.has_news:
            self._trouble.has_news = False
            return True
        return False

    def write_logs(self, steps: dict[int, dict[str, float]]) -> None:
        for step, values in steps.items():
            self._engine.events.write(encoding.event(step, encoding.exact_scalars(values)), evidence=False)

    def write_history(self, updates: list[Vitals]) -> Published | None:
        """Returns the findings, if these updates have changed them."""
        if not updates:
            return None
        losses = [(each.step, each.loss) for each in updates if each.loss != history.UNKNOWN]
        self._losses.extend(losses)
        rows = [(each.step, each.loss, history.UNKNOWN if math.isnan(each.rate) else each.rate) for each in updates]
        content = history.packed(rows, [each.step for each in updates if each.bad_inputs])
        self._engine.events.write(encoding.event(updates[0].step, encoding.note(tags.HISTORY, content)))
        self._live.note_losses(updates[-1].step, [loss for _, loss in losses])
        if self._trouble:
            self._engine.safety.call(part_of("divergence"), self._trouble.follow, updates)
        return Published(None, self._live.update(updates[-1].step, None, None, True)) if self._has_news() else None

    def note_withheld(self, step: int, missing: list[int], never_heard_of: bool) -> None:
        if not self._withheld:
            self._withheld, reason = True, f"rank {listed(missing)} did not measure step {step}"
            if never_heard_of:
                reason += ", and has sent nothing. Every rank must be watched, and be able to connect to rank 0"
            log.warning("gradlight: %s. Its numbers are withheld, as are those of any step that a rank misses.", reason)
            self._engine.events.note_unchecked("the steps that some rank missed", reason, failed=False)

    def finish(
        self, passes: int, backward_at: Place | None, last: Callable[[], HostSample] | None, spoiled: list[str]
    ) -> Published:
        """`spoiled` are the weights that are not finite. `passes` counts those of a run in which nothing stepped.
        `last` has what the checks have recorded since the last check-up."""
        self._warn_of_silent_taps()
        step = self._engine.step
        if passes:
            self._write_manifest(step, nothing := HostSample({}, {}, {}, {}, {}, {}, {}), [nothing], Table(), {})
            checkup = self._begin_checkup(step, updates=0)
            checkup.add("run", "passes", passes, place=backward_at)
            self._write_checkup(checkup)
        records = Checkup(step - 1)
        for (source, name, layer, place), value in last().records.items() if last else ():
            records.add(source, name, value, layer, place)
        if spoiled or records.sources:
            end = {"nonfinite_weights": spoiled, "records": records.encoded()}
            self._engine.events.write(encoding.event(step - 1, encoding.note(tags.END, end)))
        return Published(None, self._live.finish() if self._described or self._withheld else [])

    def _scalars(self, signals: Sequence[Signal], merged: HostSample) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for signal in signals:
            if isinstance(signal, BuiltInSignal):
                scalars |= self._engine.safety.call(part_name(signal), signal.scalars, merged) or {}
        return scalars

    def _write_record(self, record: StepRecord) -> None:
        self._engine.events.write(encoding.event(record.step, encoded_scalars(record)))
        for histograms in encoded_histograms(record):
            self._engine.events.write(encoding.event(record.step, histograms), evidence=False)

    def _write_notes(self, step: int, signal: BuiltInSignal, merged: HostSample, ranks: list[HostSample]) -> None:
        for tag, content in signal.notes(merged, ranks).items():
            self._engine.events.write(encoding.event(step, encoding.note(tag, content)), evidence=False)

    def _begin_checkup(self, step: int, **facts: Any) -> Checkup:
        checkup = Checkup(step)
        for name, value in (facts | {"replicas": self._layout.replicas, "sharded": self._layout.sharded}).items():
            checkup.add("run", name, value)
        return checkup

    def _checkup(self, step: int, progress: Progress, merged: HostSample, ranks: list[HostSample]) -> Checkup:
        checkup = self._begin_checkup(
            step, updates=progress.updates, passes=progress.passes, evaluated=progress.evaluated
        )
        if place := self._engine.loop.place:
            checkup.add("run", "trainer", 1, place=place)
        if recent := [loss for at, loss in self._losses if at <= step][-RECENT_LOSSES:]:
            checkup.add("run", "recent_loss", sum(recent) / len(recent))
        self._losses = deque((each for each in self._losses if each[0] > step), self._losses.maxlen)
        for signal in self._signals.of_checkups:
            self._engine.safety.call(part_name(signal), signal.record, checkup, merged)
        self._signals.probes.record_all(checkup, merged, ranks)
        self._write_checkup(checkup)
        return checkup

    def _write_checkup(self, checkup: Checkup) -> None:
        self._engine.events.write(encoding.event(checkup.step, encoding.note(tags.CHECKUP, checkup.encoded())))

    def _merged(self, ranks: list[HostSample]) -> HostSample:
        """Also takes over the parts that other ranks have switched off."""
        merged = HostSample.merged(ranks, self._layout)
        for part, reason in merged.off.items():
            self._engine.safety.switch_off(part, reason)
            public = ((PUBLIC, family) for family in merged.names.get(part, ()))
            own = merged.names.get("concatenated", ()) if part == TAPS else _FAMILIES_OF.get(part, ())
            for family in (*own, *public):
                merged.tables.pop(family, None)
                merged.numbers.pop(family, None)
        return merged

    def _overview(self, merged: HostSample) -> dict[str, float]:
        scalars = {}
        if "grad" in merged.tables:
            scalars[tags.GRAD_NORM] = merged.tables["grad"].global_norm
            if self._was_clipped(merged):
                scalars[tags.GRAD_NORM_CLIPPED] = merged.tables["clipped"].global_norm
        if "optimizers" in merged.tables:
            scalars |= {f"{tags.GRAD_NORM}/{at}": norm for at, norm in norms(merged.tables["optimizers"]).items()}
        for tag, name in ((tags.LOSS, "loss"), (tags.LEARNING_RATE, "lr")):
            if (number := merged.finite(name)) is not None:
                scalars[tag] = number
        return scalars

    def _was_clipped(self, merged: HostSample) -> bool:
        """Whether the gradients were changed, and then used."""
        before, after = merged.tables["grad"], merged.tables.get("clipped")
        if after is None or merged.numbers.get("steps_left_out"):
            return False
        if self._engine.loop.scaler is not None and math.isnan(before.global_norm):  # an overflow
            return False
        if merged.numbers.get("steps_clipped") or before.keys != after.keys:
            return True
        if before is after or np.array_equal(before.rows, after.rows):
            return False
        return not np.allclose(list(norms(before).values()), list(norms(after).values()), 1e-5, 0, equal_nan=True)

    def _write_manifest(
        self, step: int, merged: HostSample, ranks: list[HostSample], grads: Table[str], families: dict[str, list[str]]
    ) -> None:
        """The manifest holds what the numbers do not: the model's order, its stages, and what had no gradient."""
        manifest = {kind: merged.names.get(kind, []) for kind in ("params", "taps", "groups")}
        manifest["params"] = merged.names.get("rows") or manifest["params"]
        known: dict[Family, Any] = {(PUBLIC, family): names for family, names in families.items()}
        known.update(manifest.items(), measured=grads.keys)
        if known == self._last_known:
            return
        self._last_known = known
        if self._described and all(self._described[kind].issuperset(names) for kind, names in known.items()):
            return
        for kind, names in known.items():
            self._described[kind].update(names)
        stages = {
            name: stage
            for rank, part in enumerate(ranks)
            if (stage := self._layout.stage_of(rank))
            for kind in manifest
            for name in part.names.get(kind, ())
        }
        facts = {
            "stages": stages,
            "counts": dict(zip(grads.keys, map(int, grads.rows[:, COUNT]), strict=True)),
            "loss_scaling": self._engine.loop.scaler is not None,
            "counts_from": self._engine.loop.counts_from,
            "families": families,
            "ignore": self._ignore,
            "follows_course": self._trouble is not None,
            "hides": dict(self._layout.pieces.hides) if self._layout.pieces else {},
        }
        self._engine.events.write(encoding.event(step, encoding.note(tags.MANIFEST, manifest | facts)))

    def _note_silent_taps(self, merged: HostSample) -> None:
        if "grad" not in merged.tables or TAPS in merged.off:
            return
        heard = {*merged.table("tap").keys, *merged.names.get("incomplete", ())}
        for name in merged.names.get("required", ()):
            self._silent_taps[name] = self._silent_taps.get(name, True) and name not in heard
        self._samples += 1
        if self._samples == SAMPLES_FOR_A_TAP:
            self._warn_of_silent_taps()

    def _warn_of_silent_taps(self) -> None:
        if silent := [name for name, is_silent in self._silent_taps.items() if is_silent]:
            self._silent_taps |= dict.fromkeys(silent, False)
            log.warning(
                "gradlight: no gradient passed these taps in %d sampled steps: %s. A module that did not run, that "
                "nothing trainable precedes, or that was compiled and run before gradlight began has none. "
                "'optional:' silences this.",
                self._samples,
                ", ".join(map(repr, silent)),
            )


def _with_strays(merged: HostSample) -> Table[str]:
    """The parameters' rows, with those that get gradients and are in no optimizer."""
    grads = merged.table("grad")
    return Table.merged([grads, merged.tables["stray"]]) if "stray" in merged.tables else grads
