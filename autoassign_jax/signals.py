"""Ctrl-C, SIGTERM and a closed terminal, put off until the work in hand is safe on disk."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Self


class StopRequest:
    """Hears the signals that ask the process to stop, inside its `with` block.

    The first only sets `number`, for the caller to act on, and a further Ctrl-C raises `KeyboardInterrupt`.
    With `interrupts`, every signal raises that.
    """

    def __init__(self, *, interrupts: bool = False) -> None:
        self.number = 0
        self._interrupts, self._is_put_off = interrupts, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self._previous = {number: signal.signal(number, self._hear) for number in _stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """No signal interrupts this block. If one has come by its end, `KeyboardInterrupt` follows."""
        self._is_put_off = True
        try:
            yield
        finally:
            self._is_put_off = False
        if self.number:
            raise KeyboardInterrupt

    def _hear(self, number: int, _: object) -> None:
        insists = self.number and number == signal.SIGINT
        self.number = number
        if (self._interrupts or insists) and not self._is_put_off:
            raise KeyboardInterrupt


def end_as_signalled(number: int) -> NoReturn:
    """End the way that the signal would have, had it not been put off."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _stop_signals() -> list[int]:
    """SIGHUP is left alone where `nohup` has said to ignore it. Windows has none."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]
