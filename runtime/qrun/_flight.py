"""What the scheduler remembers of a step until it completes."""

from qrun._sequence import Sequence


class Flight:
    def __init__(self) -> None:
        self.rows: list[Sequence | None] = []  # whom each output samples for; None follows a guess or scores a prompt
        self.scoring: list[tuple[Sequence, slice]] = []
        self.onward: dict[int, int] = {}  # for the last row of each chunk that samples nothing, the token after it
        self.decisive = False  # whether the next step depends on its tokens, through a grammar's mask or a guess
