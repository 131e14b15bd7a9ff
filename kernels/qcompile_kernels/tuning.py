"""What a kernel family tells the tuner."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, TypeVar

Choice = TypeVar("Choice", covariant=True)


class Card(NamedTuple):
    capability: str  # a GPU target's name, or a CPU's instruction set
    processors: int


class Problem(Protocol[Choice]):
    """One shape of one family. It and its choices are hashable, and a choice's str names it in records."""

    family: ClassVar[str]
    templates: ClassVar[tuple[str, ...]]  # a record is exact only while these are unchanged

    @property
    def shape(self) -> str:
        """All that its speed depends on."""

    @property
    def kin(self) -> str:
        """Shapes that agree in this may borrow each other's records."""

    def space(self, tokens: int, card: Card) -> Sequence[Choice]:
        """The choices that fit the card, for steps of up to `tokens`. Those likely to be fastest come first."""
