"""Read the value of `-pretrained_weights`, which nnU-Net does not pass to a trainer, from the call stack."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nnunetv2.run import run_training

_PATH_GETTERS: dict[str, Callable[[Mapping[str, Any]], str | None]] = {
    "execute_training": lambda variables: variables["options"].pretrained_weights,
    "run_training": lambda variables: variables.get("pretrained_weights"),
    "run_ddp": lambda variables: variables["pretrained_weights"],
    "maybe_load_checkpoint": lambda variables: variables["pretrained_weights_file"],
}
"""The functions of nnU-Net's `run_training` module, and how to get the path from the local variables of each."""


def get_pretrained_weights_path() -> Path | None:
    """Return the `-pretrained_weights` path. It is on the stack while nnU-Net constructs or initializes a trainer."""
    for frame_info in inspect.stack(context=0):
        is_run_training_module = frame_info.frame.f_globals.get("__file__") == run_training.__file__
        if is_run_training_module and frame_info.function in _PATH_GETTERS:
            path = _PATH_GETTERS[frame_info.function](frame_info.frame.f_locals)
            if path:
                return Path(path)
    return None
