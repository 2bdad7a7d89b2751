"""Load a trained model from a results directory, of the plugin or of default nnU-Net, or from an export."""

import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.model_directory import PLANS_FILE
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import find_checkpoint
from nnunet_wtext.checkpoints.schema import StateDict, get_provenance, get_training_state
from nnunet_wtext.datasets.cases import Case, read_images
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.provenance import TrainingProvenance
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, raise_if_fatal
from nnunet_wtext.inference.postprocessing import PostprocessingSteps, read_postprocessing_steps
from nnunet_wtext.inference.predictor import Predictor
from nnunet_wtext.inference.training_statistics import LOW_INTENSITIES_KEY, TrainingStatistics, compute_low_intensities
from nnunet_wtext.integration import compat
from nnunet_wtext.integration.registry import TRAINER_MODULES, find_trainer_class
from nnunet_wtext.io.mask_source import SOURCE_KEY, compute_source_id
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.plans.plan import Plan, get_configuration
from nnunet_wtext.plans.trainer_network import build_trainer_network
from nnunet_wtext.preprocessing.network_input import preprocess_for_inference
from nnunet_wtext.preprocessing.nnunet_inputs import open_preprocessor_inputs
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json

MANIFEST_FILE = "manifest.json"
EXPORT_FORMAT = 3
_CHANNELS_LAST_MODULES = ("dynamic_network_architectures.architectures.unet", "nnunet_wtext.")
"""Module prefixes of the networks that are known to work in any memory format."""
PreprocessedInput = tuple[torch.Tensor, dict[str, Any]]
"""The (channels, z, y, x) network input, and nnU-Net's properties of its scan."""


class _SkipRandomInit(TorchFunctionMode):
    """Skips random weight initialization, which imports SymPy (half a second) even for meta tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return None
        return func(*args, **(kwargs or {}))


@dataclass
class Model:
    """The plan, weights and inference settings of a trained model."""

    plan: Plan
    trainer_name: str
    mirror_axes: tuple[int, ...] | None
    weights: dict[str, StateDict]
    """By fold."""
    teacher_weights: dict[str, StateDict]
    """By fold, for the folds that have a teacher."""
    provenance: dict[str, list[TrainingProvenance]]
    """By fold: the recorded runs that led to its weights."""
    is_described_by_plans: bool
    """False if the trainer builds a custom network, and therefore has to be installed."""
    postprocessing: PostprocessingSteps
    training_statistics: TrainingStatistics

    @classmethod
    def from_path(cls, path: Path, folds: Sequence[int | str] = (), checkpoint: str = FINAL) -> "Model":
        """Load a directory with plans.json, one of its fold directories, or an exported zip file.

        `folds` defaults to every numbered fold that has `checkpoint`, or to fold_all if there is none.
        """
        path = Path(path)
        if path.is_file() and zipfile.is_zipfile(path):
            with tempfile.TemporaryDirectory() as temporary_directory:
                return cls.from_path(_extract_archive(path, Path(temporary_directory)), folds, checkpoint)
        if path.name.startswith("fold_"):
            folds = folds or [path.name.removeprefix("fold_")]
            path = path.parent
        if not (path / PLANS_FILE).is_file():
            fix = "pass a directory like Dataset004_X/nnUNetTrainerWTBCP__nnUNetPlans__3d_fullres, or an export"
            raise DataError(ValidationIssue(path, f"is not a model: it has no {PLANS_FILE}", fix))
        plans = files.read_json(path / PLANS_FILE)
        if (path / MANIFEST_FILE).is_file():
            _verify_manifest(path, plans)

        weights = {}
        teacher_weights = {}
        provenance = {}
        for fold in _select_folds(path, folds, checkpoint):
            checkpoint_path = path / f"fold_{fold}" / checkpoint
            content = load_checkpoint(checkpoint_path)
            weights[fold] = content["network_weights"]
            provenance[fold] = get_provenance(content)
            if teacher := get_training_state(content).get("teacher_weights"):
                teacher_weights[fold] = teacher

        # The settings are read from the last fold's checkpoint.
        if "init_args" not in content:
            problem = "holds only weights, without nnU-Net's trainer name and configuration"
            raise DataError(ValidationIssue(checkpoint_path, problem, "use a checkpoint that nnU-Net wrote"))
        plan = Plan.from_plans(plans, content["init_args"]["configuration"], files.read_json(path / DATASET_JSON))
        trainer_name = content["trainer_name"]
        mirror_axes = content.get("inference_allowed_mirroring_axes")
        is_builtin_trainer = trainer_name in ("nnUNetTrainer", *TRAINER_MODULES)
        return cls(
            plan=plan,
            trainer_name=trainer_name,
            mirror_axes=mirror_axes and tuple(mirror_axes),
            weights=weights,
            teacher_weights=teacher_weights,
            provenance=provenance,
            is_described_by_plans=get_training_state(content).get("described_by_plans", is_builtin_trainer),
            postprocessing=read_postprocessing_steps(path, list(weights)),
            training_statistics=TrainingStatistics.from_directory(path, plan),
        )

    def build_network(self, weights: StateDict) -> nn.Module:
        """Build the network in evaluation mode, with `weights` loaded."""
        plan = self.plan
        if self.is_described_by_plans:  # avoids importing the training stack and initializing weights
            try:
                with torch.device("meta"), _SkipRandomInit():
                    network = plan.build_network()
            except (ImportError, ValueError) as error:  # nnU-Net rejects a class that it cannot find or does not trust
                message = f"The network in {PLANS_FILE} of {plan.dataset_name} cannot be built: {error}"
                raise WtextError(message) from error
            network.load_state_dict(weights, assign=True)
            network.float()  # models from nnU-Net's hub store their kernels in float16
        else:
            trainer_class = find_trainer_class(self.trainer_name)
            network = build_trainer_network(
                trainer_class, plan.plans_manager, plan.configuration_manager, plan, deep_supervision=False
            )
            network.load_state_dict(weights)
        return network.eval()

    def build_predictor(
        self, device: torch.device, *, mirror: bool = True, half: bool = True, networks: Sequence[nn.Module] = ()
    ) -> Predictor:
        """Build a predictor that ensembles `networks`, which default to the networks of all folds."""
        networks = networks or [self.build_network(weights) for weights in self.weights.values()]
        memory_format = torch.channels_last if self.plan.num_dimensions == 2 else torch.channels_last_3d
        for network in networks:
            if device.type == "cpu" and type(network).__module__.startswith(_CHANNELS_LAST_MODULES):
                optimize_for_cpu(network).to(memory_format=memory_format)  # type: ignore[call-overload]
        mirror_axes = self.mirror_axes if mirror else None
        return Predictor(networks, self.plan, mirror_axes, device, half=half)

    def preprocess_case(self, case: Case) -> PreprocessedInput:
        """Read and preprocess `case`. Fall back to nnU-Net's preprocessor if the plans name an unsupported reader."""
        if self.plan.reader_geometry.is_supported:
            return self.preprocess_scans(read_images(case, self.plan.num_channels))
        configuration_manager = self.plan.configuration_manager
        with open_preprocessor_inputs(case, self.plan) as inputs:
            preprocessor = configuration_manager.preprocessor_class(verbose=False)
            image, _, properties = preprocessor.run_case(*inputs, configuration_manager, self.plan.description)
        return torch.from_numpy(image), properties

    def preprocess_scans(self, scans: Sequence[Scan]) -> PreprocessedInput:
        """Crop, normalize and resample `scans`, which hold the channels of one case."""
        self.training_statistics.check_spacing_unit(scans[0], self.plan)
        image, properties = preprocess_for_inference(scans, self.plan)
        properties |= {LOW_INTENSITIES_KEY: compute_low_intensities(scans), SOURCE_KEY: compute_source_id(scans)}
        return image, properties


def _extract_archive(archive_path: Path, output_directory: Path) -> Path:
    """Extract a zip file that holds exactly one model, and return the model's directory."""
    with zipfile.ZipFile(archive_path) as archive:
        try:
            archive.extractall(output_directory)
        except Exception as error:
            raise DataError(ValidationIssue(archive_path, f"cannot be unpacked ({error})", "copy it again")) from error
    plans_paths = list(output_directory.rglob(PLANS_FILE))
    if len(plans_paths) != 1:
        problem = f"holds {len(plans_paths)} models, expected 1"
        raise DataError(ValidationIssue(archive_path, problem, "unpack it and pass the directory of one model"))
    return plans_paths[0].parent


def _select_folds(model_directory: Path, requested: Sequence[int | str], checkpoint: str) -> list[str]:
    """Return the `requested` folds, else the numbered folds that have `checkpoint`, else fold "all"."""
    available = sorted(
        directory.name.removeprefix("fold_")
        for directory in model_directory.glob("fold_*")
        if find_checkpoint(directory / checkpoint)
    )
    numbered = [fold for fold in available if fold != "all"]
    folds = [str(fold) for fold in requested] or numbered or available
    if not folds or set(folds) - set(available):
        problem = f"has {checkpoint} for these folds only: {', '.join(available) or 'none'}"
        fix = "finish the training, or choose with --fold and --checkpoint"
        raise DataError(ValidationIssue(model_directory, problem, fix))
    return folds


def _verify_manifest(directory: Path, plans: Json) -> None:
    """Check an export's checksums, and that its plans name only network classes, since it is untrusted input."""
    manifest = files.read_json(directory / MANIFEST_FILE)
    files.check_format_version(directory / MANIFEST_FILE, manifest.get("format"), EXPORT_FORMAT)
    issues = []
    for name, checksum in manifest["sha256"].items():
        path = directory / name
        if not path.is_file() or files.compute_sha256(path) != checksum:
            issues.append(ValidationIssue(path, "is missing or differs from its checksum", "copy the export again"))
    raise_if_fatal(issues)
    for name in plans["configurations"]:
        compat.check_architecture_is_trusted(get_configuration(plans, name)["architecture"], directory / PLANS_FILE)
