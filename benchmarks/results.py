"""What a run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = ("auto", "cuda", "triton")


def reason(error: BaseException) -> str:
    """One line, for a row's notes."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@dataclass
class Row:
    """One case. The mappings are keyed by contender."""

    kind: str
    flops: int
    bytes_moved: int
    microseconds: dict[str, float] = field(default_factory=dict)
    baseline_microseconds: dict[str, float] = field(default_factory=dict)
    scratch_bytes: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why it refused a case that it need not take
    failed: dict[str, str] = field(default_factory=dict)
    shape: str = ""  # where the name doesn't give it

    def gigabytes_per_second(self, who: str) -> float:
        return self.bytes_moved / self.microseconds[who] / 1e3

    def teraflops(self, who: str) -> float:
        return self.flops / self.microseconds[who] / 1e6

    def fastest_peer(self) -> str | None:
        peers = (who for who in self.microseconds if who not in OURS)
        return min(peers, key=self.microseconds.__getitem__, default=None)

    def speed(self, who: str) -> float | None:
        """The baseline's time, or else the fastest peer's, over this contender's: more is better."""
        peer = self.fastest_peer()
        other = self.baseline_microseconds.get(who, self.microseconds[peer] if peer else None)
        return other / self.microseconds[who] if other and who in self.microseconds else None


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    not_installed: list[str] = field(default_factory=list)
    read_gigabytes_per_second: float | None = None
    matmul_teraflops: float | None = None
    rows: dict[str, Row] = field(default_factory=dict)
    training_memory: dict[str, float] = field(default_factory=dict)  # by length: a step's peak over q, k and v's bytes
    failed: dict[str, str] = field(default_factory=dict)  # measurements that belong to no row
    others_training_memory: dict[str, dict[str, float]] = field(default_factory=dict)  # of contenders besides `auto`

    def training_memory_of(self, who: str) -> dict[str, float]:
        return self.training_memory if who == "auto" else self.others_training_memory.setdefault(who, {})

    def bare_microseconds(self, row: Row) -> float | None:
        """Moving the row's bytes or doing its products, whichever takes longer, at this run's ceilings."""
        if not (self.read_gigabytes_per_second and self.matmul_teraflops):
            return None
        return max(row.bytes_moved / self.read_gigabytes_per_second / 1e3, row.flops / self.matmul_teraflops / 1e6)

    def families(self) -> dict[str, dict[str, Row]]:
        """Rows by the two parts of their names, family/label."""
        families: dict[str, dict[str, Row]] = {}
        for name, row in self.rows.items():
            family, _, label = name.rpartition("/")
            families.setdefault(family, {})[label] = row
        return families

    def save(self, path: Path) -> None:
        """A run that is killed while it saves keeps its previous file."""
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls(**fields | {"rows": {name: Row(**row) for name, row in fields["rows"].items()}})
