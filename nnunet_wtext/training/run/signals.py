"""Record a scheduler's stop signals, for the training loop to act on between two steps."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

GRACEFUL_STOP_SIGNALS = [signal.SIGUSR1] if hasattr(signal, "SIGUSR1") else []
"""nnU-Net's request to save and exit with status 0. Windows does not have it."""
STOP_SIGNALS = [*GRACEFUL_STOP_SIGNALS, signal.SIGTERM]


class StopSignals:
    """Holds the number of the stop signal that has arrived, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._numbers: Sequence[int] = ()

    def record(self, number: int, frame: object = None) -> None:
        """Handle a signal. SIGTERM takes precedence, since its exit status reports an interrupted job."""
        if self.received != signal.SIGTERM:
            self.received = number

    def reinstall_handlers(self) -> None:
        """Install the handlers again. Triton's LLVM replaces them whenever `torch.compile` builds a kernel."""
        for number in self._numbers:
            signal.signal(number, self.record)

    @contextmanager
    def catch(self, numbers: Sequence[int]) -> Iterator[None]:
        """Record the signals `numbers` within the block. Python allows handlers only in the main thread."""
        outer_numbers = self._numbers
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, self.record) for number in self._numbers}
        try:
            yield
        finally:
            self._numbers = outer_numbers
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
