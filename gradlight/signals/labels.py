"""Which parameters a monitor shows, and under what names."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from gradlight.engine.layout import Layout
from gradlight.engine.optimizers import ForEach
from gradlight.model.names import Pattern, all_parameter_names, parameter_names, select_modules

# Parameters that are not shown still count in the global norm. They share this label, which no name can be.
HIDDEN = ""


class Labels:
    """A parameter's label is its name, the name of the block that it is merged into, or `HIDDEN`.

    Attributes:
        of: gives the labels of a list of parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        params: Sequence[Pattern],
        exclude: Sequence[Pattern],
        blocks: Sequence[Pattern],
    ) -> None:
        self._model, self._params, self._exclude, self._blocks = model, params, exclude, blocks
        self._layout = layout
        self._labels: dict[Tensor, str] = {}
        self._names: dict[Tensor, str] = {}
        self.of = ForEach(self.__getitem__)
        self._refresh()

    def _refresh(self) -> None:
        def matching(chosen: Sequence[Pattern]) -> set[Tensor]:
            names = {name for pattern in chosen for name in pattern.names(self._model)}
            return {parameter for name, parameter in all_parameter_names(self._model) if name in names}

        shown = matching(self._params) - matching(self._exclude)
        blocks, names = select_modules(self._model, self._blocks), parameter_names(self._model)
        of_blocks = {name: self._block_label(name, block) for name, block in blocks.items()}
        self.groups = list(of_blocks.values())
        for parameter, name in names.items():
            self._names[parameter] = self._layout.shown_name(parameter, name)
            parts = name.split(".")
            outer = (".".join(parts[:depth]) for depth in range(1, len(parts)))
            label = next((of_blocks[block] for block in outer if block in blocks), self._names[parameter])
            self._labels[parameter] = label if parameter in shown else HIDDEN
        self._order = [label for label in dict.fromkeys(self._labels.values()) if label != HIDDEN]
        self.of.forget()

    def _block_label(self, name: str, block: nn.Module) -> str:
        """With the rank, if all of the block is this rank's own."""
        labels = {self._layout.shown_name(parameter, name) for parameter in block.parameters()}
        return labels.pop() if len(labels) == 1 else name

    def __getitem__(self, parameter: Tensor) -> str:
        if parameter not in self._labels:  # added since fit began, or not the module's at all
            self._refresh()
        return self._labels.setdefault(parameter, HIDDEN)

    def by_name(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        """Those of these parameters that are shown, under their own names, in the model's order."""
        wanted = {parameter for parameter in parameters if self[parameter] != HIDDEN}
        return {name: parameter for parameter, name in self._names.items() if parameter in wanted}

    def shown(self, parameters: Sequence[Tensor]) -> list[str]:
        """The labels of these parameters in the model's order."""
        if (labels := self.of(parameters)) == self._order:
            return self._order
        wanted = set(labels)
        return [label for label in self._order if label in wanted]
