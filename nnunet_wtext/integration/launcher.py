"""Forward a scheduler's signals from a launcher, torchrun or nnU-Net's -num_gpus, to the ranks that it started.

nnU-Net 2.9 forwards only SIGUSR1, and only under -num_gpus. SIGUSR1 kills torchrun. Neither launcher ever imports
the trainer, so the start-up hook calls this module.
"""

import multiprocessing
import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nnunet_wtext.integration.registry import TRAINER_MODULES


def relay_signals(command: Sequence[str]) -> None:
    """Install the signal handlers if `command` names a plugin trainer, or a subclass whose name starts with one."""
    trainer_names = tuple(TRAINER_MODULES)
    has_plugin_trainer = any(argument.removeprefix("-tr=").startswith(trainer_names) for argument in command)
    if has_plugin_trainer and hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, _forward_signal)
        signal.signal(signal.SIGTERM, _terminate_ranks)  # torchrun installs its own, which also waits for the ranks


def _forward_signal(signal_number: int, frame: object) -> None:
    """Send the signal to each child process that has a handler for it. It would kill any other child."""
    signal_bit = 1 << (signal_number - 1)
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            status = dict(re.findall(r"^(PPid|SigCgt):\s*(\w+)", path.read_text(errors="replace"), re.MULTILINE))
            is_child = int(status["PPid"]) == os.getpid()
            if is_child and int(status["SigCgt"], 16) & signal_bit:
                os.kill(int(path.parent.name), signal_number)


def _terminate_ranks(signal_number: int, frame: object) -> None:
    """Send SIGTERM to each rank, wait for all of them, and exit."""
    processes = multiprocessing.active_children()
    for process in processes:
        process.terminate()
    for process in processes:
        process.join()
    raise SystemExit(128 + signal_number)
