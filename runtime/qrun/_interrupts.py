"""Hold Ctrl-C back until a step is over, so that it cannot leave the scheduler and the device out of step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises KeyboardInterrupt if one is due. A second Ctrl-C is not held back."""
    due = False

    def check() -> None:
        if due:
            raise KeyboardInterrupt

    def note(*_: object) -> None:
        nonlocal due
        check()
        due = True

    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield check
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield check
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    check()
