"""A monitor's life during one `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradlight.autograd._compat import backward_is_partial
from gradlight.autograd.graph import backward_graph
from gradlight.autograd.names import Pattern, known_names, matched_nowhere
from gradlight.autograd.taps import Taps
from gradlight.board.graph import MAX_DRAWN_NODES, graph_event
from gradlight.engine.layout import Layout
from gradlight.engine.optimizers import before_update, parameters_of
from gradlight.integrations.lightning._compat import accumulating, logger_step
from gradlight.monitor.cadence import Cadence
from gradlight.monitor.collector import Watch
from gradlight.monitor.labels import Labels
from gradlight.monitor.publisher import Publisher
from gradlight.monitor.signals import SIGNALS
from gradlight.monitor.signals.base import Context


@dataclass(frozen=True)
class Options:
    params: Sequence[Pattern]
    taps: Sequence[Pattern] | None
    exclude: Sequence[Pattern]
    group_by: Sequence[Pattern]
    every_n_steps: int | None
    histogram_every_n_steps: int | None
    signals: Sequence[str]
    clipped_norm: bool
    graph: bool


class Session:
    """Follows the Trainer's hooks, and opens a `Watch` for each update that is sampled."""

    def __init__(self, trainer: pl.Trainer, options: Options) -> None:
        self._trainer, self._options, self._model = trainer, options, trainer.lightning_module
        layout = Layout.of(trainer, "GradientMonitor")
        labels = Labels(self._model, options.params, options.exclude, options.group_by)
        self._context = Context(trainer, layout, labels)
        self._signals = [SIGNALS[name](self._context) for name in options.signals]
        every = options.every_n_steps or trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._cadence = Cadence(every, options.histogram_every_n_steps)
        self.publisher = Publisher(trainer, layout, self._signals)
        self._taps = Taps(self._model, options.taps, options.exclude, self._tap)
        self._hooked: dict[Optimizer, RemovableHandle] = {}
        self._watch: Watch | None = None
        self._between_updates, self._stepped, self._checked, self.in_backward = True, False, False, False

    def begin_batch(self, batch: Any) -> None:
        for optimizer in self._trainer.optimizers:
            if optimizer not in self._hooked and isinstance(optimizer, Optimizer):
                self._hooked[optimizer] = before_update(optimizer, self._before_update)
        if self._between_updates:
            self._between_updates = self._stepped = False
            sampled, histogram = self._cadence.begin(logger_step(self._trainer))
            if sampled:
                self._watch = Watch(self._context, self._signals, histogram, self._options.clipped_norm)
        if self._watch:
            self._taps.armed = True
            self._watch.batch(batch)

    def _tap(self, name: str, grad: Tensor) -> None:
        # A gradient penalty's autograd.grad passes the taps too, with the gradient of something else.
        if self._watch and (self.in_backward or not backward_is_partial()):
            self._watch.tap(name, grad)

    def before_backward(self, loss: Tensor) -> None:
        self.in_backward = True
        if not self._checked and self._options.graph and self._trainer.is_global_zero and loss.requires_grad:
            self._draw(loss)
        self._check_patterns()

    def _draw(self, loss: Tensor) -> None:
        nodes = backward_graph(loss, self._model).nodes
        if len(nodes) <= MAX_DRAWN_NODES:
            self.publisher.events.write(graph_event(nodes))

    def before_clipping(self, optimizer: Optimizer) -> None:
        self._note_step(optimizer)
        if self._watch:
            self._watch.before_clipping(optimizer)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._note_step(optimizer)
        if self._watch:
            self._watch.before_update(optimizer)

    def _note_step(self, optimizer: Optimizer) -> None:
        self._stepped = True
        if not self._checked and any(p.grad is not None for p in parameters_of(optimizer)):
            self._check_patterns()

    def end_batch(self) -> None:
        self._taps.armed = False
        # Other callbacks decide on callback_metrics, so every rank must get a record at the same batch.
        self.publisher.deliver(wait=self._trainer.world_size > 1)
        automatic = self._model.automatic_optimization
        if accumulating(self._trainer) if automatic else not self._stepped:
            return
        step, watch = logger_step(self._trainer), self._watch
        self._between_updates, self._watch = True, None
        self._cadence.end(step, watch is not None, watch is not None and watch.sample.histogram)
        if watch:
            sample = watch.finish()
            sample.names.update(broken=self._taps.finish(), taps=self._taps.names, required=self._taps.required)
            self.publisher.publish(step, sample)

    def close(self, failed: bool) -> None:
        self._taps.close()
        for handle in self._hooked.values():
            handle.remove()
        if self._watch:
            self._watch.finish()
        self.publisher.close(failed)

    def _check_patterns(self) -> None:
        """After the first forward, when the explicit taps are known. Every rank raises, or none."""
        if self._checked:
            return
        self._checked = True
        options, model, explicit = self._options, self._model, self._taps.explicit_names
        unmatched = [("taps", text) for text in self._taps.unmatched()]
        for option, chosen in (
            ("params", options.params),
            ("exclude", options.exclude),
            ("group_by", options.group_by),
        ):
            for pattern in chosen:
                among_taps = option == "exclude" and any(map(pattern.matches, explicit))
                if not (pattern.optional or among_taps or pattern.names(model)):
                    unmatched.append((option, pattern.text))
        known = explicit + known_names(model, parameters=unmatched[0][0] != "taps") if unmatched else []
        if error := self.publisher.combine((unmatched, known), matched_nowhere):
            raise error
