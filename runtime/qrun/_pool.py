"""The pages of one cache group, or the seats: which are free, which are shared, and which have a key."""

from collections import OrderedDict
from collections.abc import Iterable

from qrun._pages import PageTable, empty_table


class PagePool:
    """A page with a key keeps its content when nobody holds it. It is idle then, and counts as free.

    Pages go out in this order: the last one freed, so that a CPU touches no more memory than the load needs; one
    never used, unless more than `most_idle` are idle; the one that has been idle longest.
    """

    def __init__(self, pages: int, page_tokens: int, most_idle: int) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.proven: dict[bytes, int] = {}  # pages that may be shared, by key
        self.drafts: dict[bytes, int] = {}  # pages that are not yet known to be sound
        self._most_idle = most_idle
        self._released = empty_table()
        self._never_used = 0  # the first such page
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._sharers: dict[int, int] = {}  # how many hold a page besides the first

    @property
    def free(self) -> int:
        return len(self._released) + len(self._idle) + self.pages - self._never_used

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Extend a table until it holds that many tokens. Changes nothing if too few pages are free."""
        needed = self.pages_for(tokens) - len(table)
        if needed > self.free:
            return False
        for _ in range(needed):
            if not self._released:
                if self._never_used < self.pages and len(self._idle) <= self._most_idle:
                    table.append(self._never_used)
                    self._never_used += 1
                    continue
                self.forget(self._keys[next(iter(self._idle))])
            table.append(self._released.pop())
        return True

    def release(self, table: PageTable, count: int | None = None) -> None:
        """Take back a table's first pages, or all of them. The last is of no use without the rest, so it ages first."""
        for page in reversed(table[:count]):
            if page in self._sharers:
                if others := self._sharers.pop(page) - 1:
                    self._sharers[page] = others
            elif page in self._keys:
                self._idle[page] = None
            else:
                self._released.append(page)
        del table[:count]

    def shrink(self, table: PageTable, tokens: int) -> None:
        """Take back the pages that so many tokens do not need."""
        self.release(table[self.pages_for(tokens) :])
        del table[self.pages_for(tokens) :]

    def share(self, table: PageTable, keys: Iterable[bytes]) -> None:
        """Append the proven pages with these keys."""
        for page in map(self.proven.__getitem__, keys):
            if page in self._idle:
                del self._idle[page]
            else:
                self._sharers[page] = self._sharers.get(page, 0) + 1
            table.append(page)

    def held(self, keys: list[bytes]) -> int:
        """How many of these proven pages somebody holds, so that sharing them takes none that is free."""
        return len(keys) - sum(map(self._idle.__contains__, map(self.proven.__getitem__, keys)))

    def knows(self, key: bytes) -> bool:
        return key in self.proven or key in self.drafts

    def name(self, page: int, key: bytes, proven: bool) -> bool:
        """Give a held page its key, unless some page has that key."""
        if self.knows(key):
            return False
        (self.proven if proven else self.drafts)[key] = page
        self._keys[page] = key
        return True

    def settle(self, page: int, key: bytes, sound: bool) -> None:
        """Prove or forget a draft, if it has not been evicted."""
        if self.drafts.get(key) == page:
            if sound:
                self.proven[key] = self.drafts.pop(key)
            else:
                self.forget(key)

    def forget(self, key: bytes) -> None:
        if (page := self.proven.pop(key, self.drafts.pop(key, None))) is not None:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._released.append(page)

    def rank(self, keys: Iterable[bytes], keep: bool) -> None:
        """Make each of these, if it is idle, the last to be evicted or else the first."""
        for key in keys:
            if (page := self.proven.get(key, self.drafts.get(key, -1))) in self._idle:
                self._idle.move_to_end(page, last=keep)
