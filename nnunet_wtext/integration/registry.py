"""The classes that nnU-Net's search by name can find. A default nnU-Net run imports nothing beyond this file."""

import io
import os
import re
from contextlib import redirect_stdout
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from nnunet_wtext.errors import WtextError, install_excepthook

TRAINER_MODULES = {
    "nnUNetTrainerSupervised": "supervised",
    "nnUNetTrainerBCP": "bcp",
    "nnUNetTrainerWTBCP": "wtbcp",
    "nnUNetTrainerPatchFree": "patch_free",
    "nnUNetTrainerPatchFreeBCP": "patch_free_bcp",
    "nnUNetTrainerMeanTeacher": "mean_teacher",
    "nnUNetTrainerCPS": "cps",
    "nnUNetTrainerUniMatch": "unimatch",
}
"""The module of each trainer class, under `nnunet_wtext.trainers`."""
ORIENTED_READER_PATTERN = re.compile(r"OrientedReader([LRAPSI]{3})")
ALIGNED_READER_PATTERN = re.compile(r"AlignedReader([LRAPSI]{3})((?:_m?\d+){3})(?:_(stack|flat)([012]))?")


def get_trainer_class(name: str) -> Any:
    """Import the trainer class `name`. As a module's `__getattr__`, raise `AttributeError` for any other name."""
    if name not in TRAINER_MODULES:
        raise AttributeError(name)
    install_excepthook()
    return getattr(_import_submodule(f"trainers.{TRAINER_MODULES[name]}"), name)


def find_trainer_class(name: str) -> Any:
    """Return the trainer class `name` as nnU-Net finds it: the plugin's, its own, or one under nnUNet_extTrainer."""
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        with redirect_stdout(io.StringIO()):  # nnU-Net prints each module that it inspects
            return recursive_find_trainer_class_by_name(name)
    except (ImportError, RuntimeError) as error:
        reason = f"failed to import ({error})" if isinstance(error, ImportError) else "was not found"
        matches = get_close_matches(name, TRAINER_MODULES, n=1, cutoff=0.85)
        hint = f" Or did you mean '{matches[0]}'?" if matches else ""
        raise WtextError(
            f"The trainer class {name} {reason}. Set nnUNet_extTrainer to the directory that holds that class, and "
            f"install its imports. It is now {os.environ.get('nnUNet_extTrainer') or 'unset'}.{hint}"
        ) from error


def get_reader_class(name: str) -> Any:
    """Return the reader class `name`. As a module's `__getattr__`, raise `AttributeError` for any other name."""
    if not (ORIENTED_READER_PATTERN.fullmatch(name) or ALIGNED_READER_PATTERN.fullmatch(name)):
        raise AttributeError(name)
    return _import_submodule("datasets.nnunet_reader").get_reader_class(name)


def _import_submodule(name: str) -> Any:
    try:
        return import_module(f"nnunet_wtext.{name}")
    except AttributeError as error:  # nnU-Net's hasattr() would turn this into "not found"
        raise ImportError(f"nnunet_wtext.{name} failed to import: {error}") from error
