"""Turns a bad step into a log message, an entry in TensorBoard, and a folder."""

import contextlib
import dataclasses
import html
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from torch import nn

from gradlight.autograd.names import named_modules, unwrapped
from gradlight.autograd.pytree import map_tensors
from gradlight.autograd.state import State
from gradlight.engine.host_group import HostGroup, collect
from gradlight.engine.layout import Layout, whole
from gradlight.engine.worker import Worker
from gradlight.events import encoding, tags
from gradlight.events.text import listed
from gradlight.guard import storage
from gradlight.guard.evidence import RecentNorms, Update, most_involved, nbytes
from gradlight.guard.packing import pack
from gradlight.guard.verdict import Verdict
from gradlight.integrations.lightning._compat import is_a
from gradlight.integrations.lightning.destination import Events

log = logging.getLogger(__name__)
_DONE = {
    "skip": "The step was skipped.",
    "stop": "The step was skipped, and the run stops.",
    "report": "It was applied.",
}


@dataclass
class Incident:
    """A bad step. `step` is on TensorBoard's x-axis. `path` is None if it was not saved."""

    step: int
    kind: str  # nonfinite_loss, nonfinite_gradient, scale_collapse or spike
    action: str
    layers: list[str]
    ranks: list[int]  # where that is known
    message: str
    path: Path | str | None = None  # a string for a remote folder


class Recorder:
    """`record` is collective. Rank 0 writes from a thread, so no rank waits for the disk."""

    def __init__(
        self, trainer: pl.Trainer, layout: Layout, peers: HostGroup, dirpath: str, max_incidents: int, max_bytes: int
    ) -> None:
        self._trainer, self._layout, self._peers = trainer, layout, peers
        self._dirpath, self._max_incidents, self._max_bytes = dirpath, max_incidents, max_bytes
        self._names: list[str] = []
        with contextlib.suppress(Exception):  # a folder that cannot be listed fails again, and is reported, later
            self._names = storage.stored_names(dirpath) if peers.rank == 0 else []
        self._events: Events | None = None
        self._disk: Worker | None = None

    def record(
        self,
        verdict: Verdict,
        action: str,
        ranks: list[int],
        update: Update,
        recent: RecentNorms,
        facts: dict[str, Any],
        model: nn.Module | None,
    ) -> Incident:
        """`model` is as it was before the step, or None if that is no longer known."""
        first_replica = self._layout.replica == 0 and self._layout.rank % self._layout.shards == 0
        weights = {} if model is None else _state_dict(model)
        in_eval = [name for name, part in named_modules(self._trainer.lightning_module) if not part.training]
        own = recent, nbytes(update.batches), nbytes(weights) * first_replica, update.communicates, in_eval

        def decide(parts: list[Any]) -> tuple[Incident, dict[str, Any]]:
            recents, batch_bytes, weight_bytes, communicates, modes = zip(*parts, strict=True)
            norms = RecentNorms.merged(list(recents))
            layers = most_involved(norms)
            where = f" on rank {listed(ranks)}" if ranks else ""
            message = (
                f"step {update.step}: {verdict}{where}. {_DONE[action]} Most involved: {listed(layers) or 'no layer'}."
            )
            incident = Incident(
                update.step, verdict.kind, action, layers, ranks, message, self._place(update.step, verdict)
            )
            room = self._max_bytes - nbytes(norms)
            return incident, {
                "batches": sum(batch_bytes) <= room,
                "weights": model is not None and sum(batch_bytes) + sum(weight_bytes) <= room,
                "communicates": any(communicates),
                "in_eval": sorted(set().union(*modes)),
                "recent": norms,
            }

        incident, plan = self._peers.combine(own, decide)
        notes = []
        if incident.path is not None:
            weights = (
                map_tensors(whole, weights) if plan["weights"] else {}
            )  # every rank takes part in gathering shards
            files = self._own_files(update, model, plan["batches"], weights if first_replica else {})
            parts = collect(files, self._peers.group)
            notes = [note for _, note in parts if note][:1] + ["The weights were left out."] * (not plan["weights"])
            summary = self._summary(incident, verdict, update) | facts | plan
            self._write(incident, summary, {name: data for files, _ in parts for name, data in files.items()})
        self._announce(incident, verdict, notes)
        return incident

    def _place(self, step: int, verdict: Verdict) -> Path | str | None:
        # Spikes may fill only half of the places, so that there is room for the NaN that ends a run.
        spikes = sum("_spike" in name for name in self._names)
        if len(self._names) >= self._max_incidents or (verdict.kind == "spike" and 2 * spikes >= self._max_incidents):
            return None
        name = f"step_{step:06}_{verdict.kind}"
        self._names.append(f"{name}_{len(self._names)}" if name in self._names else name)
        return f"{self._dirpath}/{self._names[-1]}" if "://" in self._dirpath else Path(self._dirpath, self._names[-1])

    def _own_files(
        self, update: Update, model: nn.Module | None, batches: bool, weights: dict[str, Any]
    ) -> tuple[dict[str, bytes], str | None]:
        rank, note = self._layout.rank, None
        content: dict[str, Any] = {}
        try:
            if not batches:
                raise TypeError(f"it is larger than max_bytes={self._max_bytes}")
            content = update.packed()
        except (TypeError, RuntimeError) as error:
            content["unsaved"] = str(error)
            note = f"Rank {rank}'s batch could not be saved, as {error}."
        states = named_modules(model) if model is not None else ()
        content["states"] = {name: pack(state.get_extra_state()) for name, state in states if isinstance(state, State)}
        files = {f"rank_{rank}.pt": storage.serialized(content)}
        if weights:
            storable = {}
            for name, value in weights.items():
                with contextlib.suppress(TypeError):  # a module's extra state may be anything
                    storable[name] = value.cpu() if hasattr(value, "cpu") else pack(value)
            files[f"weights_{self._layout.stage_of(rank)}.pt"] = storage.serialized(storable)
        return files, note

    def _summary(self, incident: Incident, verdict: Verdict, update: Update) -> dict[str, Any]:
        trainer, layout = self._trainer, self._layout
        layers = getattr(trainer.lightning_module, "_layers", None) if layout.stages > 1 else None
        return {
            "format": storage.FORMAT,
            "version": storage.FORMAT_VERSION,
            **dataclasses.asdict(incident) | {"path": None},
            "norm": verdict.norm,
            "usual_norm": verdict.usual,
            "global_step": update.global_step,
            "epoch": update.epoch,
            "length": {name: getattr(trainer, name) for name in ("max_steps", "max_epochs", "num_training_batches")},
            "true_units": update.true_units,
            "precision": str(trainer.precision),
            "device": trainer.strategy.root_device.type,
            "accumulate": trainer.accumulate_grad_batches,
            "layout": {"stages": layout.stages, "replicas": layout.replicas, "shards": layout.shards},
            "microbatches": trainer.strategy.microbatches if is_a(trainer.strategy, "GridStrategy") else 1,  # type: ignore[attr-defined]
            "stage_of": layers.stage_of if layers else {},
        }

    def _write(self, incident: Incident, summary: dict[str, Any], files: dict[str, bytes]) -> None:
        def write() -> None:
            try:
                storage.write(str(incident.path), files | {storage.SUMMARY: storage.serialized(summary)})
            except Exception as error:  # each file system has errors of its own
                log.warning("gradlight: could not save %s (%s). Training goes on.", incident.path, error)
                incident.path = None

        if self._peers.rank == 0:
            self._disk = self._disk or Worker("gradlight-incidents")
            self._disk.submit(write)

    def _announce(self, incident: Incident, verdict: Verdict, notes: list[str]) -> None:
        if self._peers.rank > 0:
            return
        path = incident.path
        text = " ".join(
            [incident.message, *notes, f"It is kept in {path}" if path else "It is not kept (max_incidents)."]
        )
        log.warning("gradlight: %s", text)
        # TensorBoard keeps only a sample of each tag's entries, so every incident has a tag of its own.
        entry = encoding.text(f"incidents/step_{incident.step}_{incident.kind}", f"<p>{html.escape(text)}</p>", "text")
        sizes = {"norm": verdict.norm, "usual_norm": verdict.usual} if verdict.usual else {}
        note = encoding.note(tags.INCIDENT, dataclasses.asdict(incident) | {"path": path and str(path)} | sizes)
        self._events = self._events or Events.open(self._trainer)
        self._events.write(encoding.event(incident.step, entry + note))

    def close(self) -> None:
        if self._disk and not self._disk.close(timeout=120):
            log.warning("gradlight: gave up waiting for an incident to be saved in %s.", self._dirpath)
        if self._events:
            self._events.close()


def plain_keys(model: nn.Module) -> dict[str, str]:
    """Each key of the state_dict, as it would be without compile and checkpoint wrappers."""
    paths = {id(module): path for path, module in model.named_modules()}
    names = {paths[id(unwrapped(module))]: name for name, module in named_modules(model)}
    parts = {key: key.rpartition(".") for key in model.state_dict()}
    return {key: ".".join(filter(None, [names.get(path, path), own])) for key, (path, _, own) in parts.items()}


def _state_dict(model: nn.Module) -> dict[str, Any]:
    keys = plain_keys(model)
    return {keys[key]: value for key, value in model.state_dict().items()}
