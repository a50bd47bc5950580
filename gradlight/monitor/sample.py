"""A sampled step on its way from one rank's device to one table for all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradlight.engine.layout import Layout
from gradlight.stats.summary import Table
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

_TAP_FAMILIES = ("tap", "underflow")


@dataclass
class Sample:
    """What one rank gathers during a step. Tallies are merged over ranks, and numbers are summed."""

    histogram: bool
    tallies: defaultdict[str, Tally[str]] = field(default_factory=lambda: defaultdict(Tally))
    numbers: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    # "params" that stepped and are shown; "taps", those of them "required" to fire, and those "broken" in this step
    names: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def start_copy(self) -> HostCopy:
        return HostCopy(tensor for tally in self.tallies.values() for tensor in tally.tensors())

    def measured(self, copy: HostCopy) -> "HostSample":
        tables = {family: tally.table(copy) for family, tally in self.tallies.items() if tally}
        return HostSample(tables, dict(self.numbers), dict(self.names))


@dataclass
class HostSample:
    """A sample on the host."""

    tables: dict[str, Table[str]]
    numbers: dict[str, float]
    names: dict[str, list[str]]

    def table(self, family: str) -> Table[str]:
        return self.tables.get(family) or Table()

    def shown(self, family: str) -> Table[str]:
        """A table of parameters without those that the user left out, in the model's order."""
        return self.table(family).only(self.names.get("params", ()))

    @staticmethod
    def merged(ranks: Sequence["HostSample"], layout: Layout) -> "HostSample":
        tables, numbers, names = defaultdict(list), Counter[str](), defaultdict[str, list[str]](list)
        for rank, part in enumerate(ranks):
            for family, table in part.tables.items():
                if family in _TAP_FAMILIES and rank % layout.shards:
                    table = _without_copies(table, ranks[rank - rank % layout.shards].table(family))
                tables[family].append(table)
            numbers.update(part.numbers)
            for kind, listed in part.names.items():
                names[kind] += listed
        whole = HostSample(
            {family: parts[0] if len(parts) == 1 else Table.merged(parts) for family, parts in tables.items()},
            dict(numbers),
            {kind: list(dict.fromkeys(listed)) for kind, listed in names.items()},
        )
        broken = whole.names.get("broken", ())
        for family in whole.tables.keys() & _TAP_FAMILIES:
            whole.tables[family] = whole.tables[family].only(n for n in whole.names["taps"] if n not in broken)
        return whole


def _without_copies(table: Table[str], first: Table[str]) -> Table[str]:
    """Under tensor parallelism an activation is a shard or a copy. A copy has the first rank's statistics."""
    seen = dict(zip(first.keys, first.rows.tolist(), strict=True))
    return table.take([at for at, key in enumerate(table.keys) if table.rows[at].tolist() != seen.get(key)])
