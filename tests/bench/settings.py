"""What suite.py tells the processes that it starts."""

import json
import os
from dataclasses import asdict, dataclass

MIB = 1 << 20


@dataclass
class Settings:
    addresses: list[str]  # By rank.
    scratch: str
    quick: bool  # Tiny sizes, which show only that it all runs.
    only: str  # A pattern for the rows' names.

    @classmethod
    def read(cls):
        return cls(**json.loads(os.environ["BENCH_SETTINGS"]))

    def as_environment(self):
        return {"BENCH_SETTINGS": json.dumps(asdict(self))}

    def repeats(self, count):
        return 1 if self.quick else count

    def size(self, count):
        return max(min(count, 1024), count >> 9) if self.quick else count

    @property
    def node_count(self):
        return len(set(self.addresses))
