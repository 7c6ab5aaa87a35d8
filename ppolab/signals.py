"""Keeping a signal from cutting a short piece of work in half."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted(*numbers: int) -> Iterator[None]:
    """Hold these signals back for a moment. Afterwards, their own handlers get any that came."""
    held: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            for number in numbers:
                if signal.getsignal(number) is not None:  # Native code's could not be put back.
                    handlers[number] = signal.signal(number, lambda came, _: held.append(came))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
