"""How a run spreads one model's gradients over the ranks, so that each value is counted once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradlight.comm.rank_local import with_rank
from gradlight.engine.pieces import Pieces


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered by stage, then by replica, then by tensor-parallel shard."""

    rank: int = 0
    stages: int = 1
    replicas: int = 1
    shards: int = 1
    sharded: bool = False  # whether parameters may be DTensors, or in `pieces`
    borrowed: frozenset[Tensor] = field(default_factory=frozenset)  # tied to a parameter of an earlier stage
    pieces: Pieces | None = None
    rank_local: frozenset[Tensor] = field(default_factory=frozenset)  # each replica has its own, as with experts

    @property
    def size(self) -> int:
        return self.stages * self.replicas * self.shards

    def replica_of(self, rank: int) -> int:
        return rank // self.shards % self.replicas

    def stage_of(self, rank: int) -> int:
        return rank // (self.shards * self.replicas)

    def rank_of(self, stage: int, replica: int) -> int:
        return (stage * self.replicas + replica) * self.shards

    @property
    def replica(self) -> int:
        return self.replica_of(self.rank)

    @property
    def stage(self) -> int:
        return self.stage_of(self.rank)

    @property
    def first_copy(self) -> bool:
        """Whether this is the first of the ranks that hold this stage."""
        return self.replica == 0 and self.rank % self.shards == 0

    def shown_name(self, parameter: Tensor, name: str) -> str:
        """With the rank, for a parameter of which other ranks may have their own."""
        return with_rank(name, self.rank) if parameter in self.rank_local and self.replicas > 1 else name

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return self.pieces.gradient(parameter) if self.pieces else parameter.grad

    def weight(self, parameter: Tensor) -> Tensor:
        """What the optimizer updates. Under DeepSpeed that is a piece of a float32 copy."""
        return self.pieces.weight(parameter) if self.pieces else parameter

    def dimensions(self, parameter: Tensor) -> int:
        return len(self.pieces.shape(parameter)) if self.pieces else parameter.ndim

    def own_parts(self, values: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Of (parameter, its gradient or weight), the parts that this rank is the one to count."""
        if self.pieces:
            return [(owner, value) for owner, value in values if value.numel() and self.pieces.counts(owner)]
        first = self.first_copy
        if not self.sharded:
            return [(p, value) for p, value in values if (first or p in self.rank_local) and p not in self.borrowed]
        parts = []
        for parameter, value in values:
            if _first_copy(value := reduced(value)) if is_distributed(value) else first or parameter in self.rank_local:
                parts.append((parameter, local(value)))
        return parts

    def own_gradients(self, parameters: list[Tensor], grads: list[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        """`own_parts` of these parameters' gradients, as a list of the parameters and a list of the parts. `grads` has
        each one's `.grad`."""
        if not (self.first_copy or self.sharded or self.pieces or self.rank_local):
            return [], []
        if self.sharded or self.pieces or self.borrowed or not self.first_copy:
            parts = self.own_parts((p, grad) for p in parameters if (grad := self.gradient(p)) is not None)
            return [owner for owner, _ in parts], [part for _, part in parts]
        # Usually every gradient is this rank's. Going through `own_parts` would make a reading about 7% slower.
        held = [grad for grad in grads if grad is not None]
        return parameters if len(held) == len(grads) else [p for p in parameters if p.grad is not None], held


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def reduced(tensor: Any) -> Any:
    """A DTensor with any pending sum over ranks carried out. That is a collective."""
    if not is_distributed(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])


def full_tensor(tensor: Any) -> Tensor:
    """A DTensor's full value, which is a collective, or else the tensor itself."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def local(tensor: Any) -> Tensor:
    """The plain tensor that holds this rank's values."""
    part = tensor.to_local() if is_distributed(tensor) else tensor
    result: Tensor = part.wait() if hasattr(part, "wait") else part
    return result


def _first_copy(tensor: Any) -> bool:
    mesh = tensor.device_mesh
    along = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return 0 in mesh.mesh and not any(placement.is_replicate() and at for placement, at in along)
