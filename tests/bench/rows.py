"""A row of the table: our times for some work, beside each peer's."""

import json
from dataclasses import asdict, dataclass, field
from statistics import median, quantiles


@dataclass
class Times:
    """In seconds. The spread is between the quartiles."""

    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, samples):
        low, _, high = quantiles(samples, method="inclusive") if samples[1:] else samples * 3
        return cls(median(samples), low, high, len(samples))

    def __str__(self):
        unit, factor = ("µs", 1e6) if self.median < 1e-3 else ("ms", 1e3)
        value = self.median * factor
        spread = (self.high - self.low) / 2 / self.median
        return f"{value:,.{0 if value >= 100 else 1}f} {unit} ±{spread:.0%}"


@dataclass
class Peer:
    name: str
    times: Times
    speedup: float
    goal: float | None
    ways: dict[str, float]  # The median of each that was tried.

    @property
    def is_missed(self):
        return self.goal is not None and self.speedup < self.goal


@dataclass
class Row:
    table: str  # "goals", "others", "sizes" or "tenfold".
    work: str
    ours: Times
    peers: list[Peer] = field(default_factory=list)
    busy_processes: int = 1  # Of clients.
    note: str = ""

    @classmethod
    def of(cls, table, work, samples, goals=None, **rest):
        """`samples` is by contender. Of those named "peer/way", each peer's best way counts."""
        row, ways = cls(table, work, Times.of(samples["ferry"]), **rest), {}
        for name, own in samples.items():
            if name != "ferry":
                peer, _, way = name.partition("/")
                ways.setdefault(peer, {})[way] = Times.of(own)
        for name, each in ways.items():
            best = min(each.values(), key=lambda times: times.median)
            tried = {way: times.median for way, times in each.items() if way}
            goal = (goals or {}).get(name)
            row.peers.append(Peer(name, best, best.median / row.ours.median, goal, tried))
        return row

    @classmethod
    def parse(cls, fields):
        peers = [Peer(**{**peer, "times": Times(**peer["times"])}) for peer in fields["peers"]]
        return cls(**{**fields, "ours": Times(**fields["ours"]), "peers": peers})

    def send(self):
        """To suite.py, which started this process."""
        print("row", json.dumps(asdict(self)), flush=True)


def by_turns(contenders, repeats, warm_ups=2):
    """Each contender gives the seconds of one checked run. Each turn starts with another one."""
    names = list(contenders)
    samples = {name: [] for name in names}
    for turn in range(warm_ups + repeats):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: own[warm_ups:] for name, own in samples.items()}
