"""What a checkpoint holds, and the migration of earlier formats. The keys are stored, and never change."""

from pathlib import Path
from typing import Any, Literal, TypedDict, cast

import numpy as np
from torch import Tensor

from nnunet_wtext.datasets.provenance import TrainingProvenance
from nnunet_wtext.utils.files import Json, check_format_version

CHECKPOINT_FORMAT = 3
StateDict = dict[str, Tensor]


class TrainingState(TypedDict, total=False):
    """The plugin's part of a checkpoint. A trainer subclass may add keys. An export keeps only a few."""

    format: int
    step: int
    epochs: int
    seconds: float
    """Training time, summed over all starts."""
    seed: int
    split: tuple[list[str], list[str]]
    """The training and the validation cases."""
    pool: list[tuple[str, str]]
    """The name of the preprocessed directory and of the case, for each unlabeled scan in sampling order."""
    seen: list[TrainingProvenance]
    """Every run that led to these weights, through pretraining or through labels. This run is the last."""
    described_by_plans: bool
    """False if the trainer builds a network that the plans do not describe."""
    history: list[dict[str, float]]
    """The mean metrics of each finished epoch."""
    tally: Json
    """The accumulated metrics of the current epoch."""
    phase: Literal["warm-up", "self-training"]
    teacher_weights: StateDict | None
    peer_weights: StateDict
    """The second trained network, if the method has one. Its optimizer state is part of "optimizer_state"."""
    checksum: int
    """The CRC-32 of all tensors, in a checkpoint that training can resume from."""


class Checkpoint(TypedDict, total=False):
    """nnU-Net's keys, and ours under "wtext". Only "network_weights" is in every file."""

    network_weights: StateDict
    optimizer_state: Json
    grad_scaler_state: Json | None
    logging: dict[str, list[Any]]
    _best_ema: float | None
    current_epoch: int
    init_args: Json
    trainer_name: str
    inference_allowed_mirroring_axes: tuple[int, ...] | None
    wtext: TrainingState


def migrate_checkpoint(content: Json, path: Path) -> Checkpoint:
    """Return `content`, as read from `path`, with the keys of the current format. Raise if its format is newer."""
    state = content.get("wtext", {})
    check_format_version(path, state.get("format", CHECKPOINT_FORMAT), CHECKPOINT_FORMAT)
    if "split" in state and "seen" not in state:  # format 1 records only its own run
        dataset_name = content["init_args"]["plans"]["dataset_name"]
        state["seen"] = [{"dataset": dataset_name, "labelled": state["split"][0], "identities": []}]
    for run in state.get("seen", ()):  # formats 1 and 2 do not record the unlabeled scans
        run.setdefault("unlabelled", [])
    return cast(Checkpoint, content)


def get_training_state(checkpoint: Checkpoint) -> TrainingState:
    """Return the plugin's part of `checkpoint`, which is empty if one of nnU-Net's trainers wrote it."""
    return checkpoint.get("wtext", {})


def get_provenance(checkpoint: Checkpoint) -> list[TrainingProvenance]:
    """Return every recorded run that led to the weights of `checkpoint`, oldest first."""
    return get_training_state(checkpoint).get("seen", [])


def sum_epoch_seconds(checkpoint: Checkpoint) -> float:
    """Return the duration of all epochs, which every trainer logs."""
    log = checkpoint["logging"]
    return float(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"]).sum())
