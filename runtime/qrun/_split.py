"""How an artifact is divided among ranks. It is part of the artifact format."""

from typing import NamedTuple

MOST_RANKS = 256


class Split(NamedTuple):
    """`pp` groups, each with a run of the layers. The `tp` neighbouring ranks of a group share out its matrices."""

    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def sampler(self) -> int:
        """The rank that has the logits, and chooses tokens."""
        return self.ranks - self.tp

    def group(self, rank: int) -> range:
        return range(rank - rank % self.tp, rank - rank % self.tp + self.tp)

    def suffix(self, rank: int) -> str:
        """What the names of a rank's own files have before their extension."""
        return f".rank{rank}" * (self.ranks > 1)

    def __str__(self) -> str:
        return " ".join(f"--{name} {count}" for name, count in self._asdict().items() if count > 1)


WHOLE = Split()
