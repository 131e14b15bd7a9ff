"""Which pages of the cache are free."""

from array import array
from typing import TypeAlias

PageTable: TypeAlias = "array[int]"


def empty_table() -> PageTable:
    return array("i")


class PagePool:
    """Hands out the most recently freed page first, so a CPU touches no more of its cache than the load needs."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self._released = empty_table()
        self._never_used = 0  # the first such page

    @property
    def free(self) -> int:
        return len(self._released) + self.pages - self._never_used

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Extend a table until it holds that many tokens. Changes nothing if too few pages are free."""
        needed = self.pages_for(tokens) - len(table)
        if needed > self.free:
            return False
        for _ in range(needed):
            if self._released:
                table.append(self._released.pop())
            else:
                table.append(self._never_used)
                self._never_used += 1
        return True

    def release(self, table: PageTable) -> None:
        self._released.extend(reversed(table))
        del table[:]
