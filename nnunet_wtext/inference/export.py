"""Export a model: its inference weights, the settings needed to run them, and salted hashes of its scans."""

import shutil
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_wtext import __version__
from nnunet_wtext.architectures.interface import LogitsModule, as_segmentation_network
from nnunet_wtext.checkpoints.model_directory import PLANS_FILE
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import get_checkpoint_paths
from nnunet_wtext.checkpoints.schema import CHECKPOINT_FORMAT
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, LABEL_KEYS
from nnunet_wtext.datasets.label_table import select_label_entries
from nnunet_wtext.datasets.leakage import anonymize_runs, infer_runs
from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.model import EXPORT_FORMAT, MANIFEST_FILE, Model
from nnunet_wtext.inference.model_card import render_model_card
from nnunet_wtext.inference.postprocessing import POSTPROCESSING_FILE, serialize_postprocessing_steps
from nnunet_wtext.integration import compat
from nnunet_wtext.integration.registry import TRAINER_MODULES
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json

MAX_RELATIVE_ERROR = 5e-3
"""The bound on the error of exported logits, relative to the largest absolute logit of the source model."""
_ONNX_FILE = "network.onnx"
_DATASET_JSON_KEYS = ("channel_names", "modality", *LABEL_KEYS, "file_ending", "licence")


def export(
    model: Path, output: Path, *, folds: Sequence[int | str] = (), checkpoint: str = FINAL, onnx: bool = False
) -> Path:
    """Export `model` to the directory `output`, or to a zip file if `output` ends in .zip, and return `output`.

    `output` is created only after the export has been reloaded and has reproduced the logits of `model`.
    With `onnx`, each fold also gets a network.onnx.
    """
    output = Path(output)
    if output.exists():
        raise WtextError(f"The output {output} already exists. Remove it, or choose another output.")
    if onnx and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise WtextError("--onnx needs the extra `onnx`: pip install onnx onnxruntime onnxscript")
    source = Model.from_path(model, folds, checkpoint)
    plan = source.plan
    trainer_name = _select_trainer_name(source)
    with tempfile.TemporaryDirectory() as archive_root, files.write_atomically(output) as temporary_path:
        if output.suffix == ".zip":
            # nnUNetv2_install_pretrained_model_from_zip unpacks these two levels into nnUNet_results.
            directory = Path(archive_root, plan.dataset_name, f"{trainer_name}__{plan.plans_name}__{plan.name}")
            _write_export(source, trainer_name, directory, onnx=onnx)
            shutil.make_archive(str(temporary_path.with_suffix("")), "zip", archive_root)
        else:
            directory = temporary_path
            _write_export(source, trainer_name, directory, onnx=onnx)
        exported = Model.from_path(temporary_path, list(source.weights))
        _verify_export(source, exported, onnx_directory=directory if onnx else None)
    return output


def _select_trainer_name(model: Model) -> str:
    """Return the most widely installed trainer that can build the network of `model`."""
    if not model.is_described_by_plans:
        return model.trainer_name
    if not model.plan.architecture["network_class_name"].startswith("nnunet_wtext."):
        return "nnUNetTrainer"
    if model.trainer_name not in TRAINER_MODULES:
        return "nnUNetTrainerSupervised"  # it builds any network that plans describe, so the subclass is not needed
    return model.trainer_name


def _build_export_plans(plan: Plan, *, for_default_nnunet: bool) -> Json:
    """Return plans with only the configuration of `plan`. With `for_default_nnunet`, they name an nnU-Net reader."""
    plans = plan.to_json()
    configuration = plans["configurations"][plan.name]
    configuration.pop("next_stage", None)
    plans["configurations"] = {plan.name: configuration}
    geometry = plan.reader_geometry
    if for_default_nnunet and geometry.nearest_nnunet_reader != geometry.reader:
        plans["image_reader_writer"] = geometry.nearest_nnunet_reader
        plans["wtext_reader"] = geometry.reader
    return plans


def _write_export(model: Model, trainer_name: str, directory: Path, *, onnx: bool) -> None:
    plan = model.plan
    for_default_nnunet = trainer_name == "nnUNetTrainer"
    dataset_json = {key: plan.description[key] for key in _DATASET_JSON_KEYS if key in plan.description}
    files.write_json(directory / PLANS_FILE, _build_export_plans(plan, for_default_nnunet=for_default_nnunet))
    files.write_json(directory / DATASET_JSON, dataset_json)
    model.training_statistics.write_json(directory)
    if model.postprocessing:
        files.write_json(directory / POSTPROCESSING_FILE, serialize_postprocessing_steps(model.postprocessing))

    for fold, weights in model.weights.items():
        runs = anonymize_runs(model.provenance[fold] or infer_runs(plan.dataset_name, fold))
        checkpoint = {
            "network_weights": weights,
            "trainer_name": trainer_name,
            "init_args": {"configuration": plan.name},
            "inference_allowed_mirroring_axes": model.mirror_axes,
            "wtext": {"format": CHECKPOINT_FORMAT, "seen": runs},
        }
        fold_directory = directory / f"fold_{fold}"
        fold_directory.mkdir()
        compat.save_checkpoint_file(checkpoint, get_checkpoint_paths(fold_directory / FINAL)[0])
        if onnx:
            _write_onnx(model.build_network(weights), _make_test_input(plan), fold_directory / _ONNX_FILE)

    versions = {"nnunet_wtext": __version__, "nnunetv2": version("nnunetv2"), "torch": version("torch")}
    model_card = render_model_card(model, versions, for_default_nnunet=for_default_nnunet, onnx=onnx)
    files.write_text(directory / "MODEL_CARD.md", model_card)
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    checksums = {path.relative_to(directory).as_posix(): files.compute_sha256(path) for path in paths}
    files.write_json(directory / MANIFEST_FILE, {"format": EXPORT_FORMAT, "versions": versions, "sha256": checksums})


def _write_onnx(network: nn.Module, image: Tensor, path: Path) -> None:
    dynamic_shapes = None
    padding_spec = as_segmentation_network(network).padding_spec
    if padding_spec and image.ndim == 5:  # the ONNX graph takes an input that is already padded
        spatial_dims = {
            2 + axis: multiple * torch.export.Dim(f"n{axis}", min=2)
            for axis, multiple in enumerate(padding_spec.multiples)
        }
        dynamic_shapes = [spatial_dims]
    program: Any = torch.onnx.export(
        LogitsModule(network).eval(),
        (image,),
        input_names=["image"],
        output_names=["logits"],
        dynamo=True,
        dynamic_shapes=dynamic_shapes,
        verbose=False,
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # they hold stack traces with local paths
    program.save(path, external_data=False)


def _make_test_input(plan: Plan) -> Tensor:
    return torch.randn((1, plan.num_channels, *plan.patch_size), generator=torch.Generator().manual_seed(0))


def _get_inference_settings(model: Model) -> dict[str, Any]:
    return {
        "mirror_axes": model.mirror_axes,
        "reader": model.plan.reader,
        "labels": select_label_entries(model.plan.description),
        "spacing": model.plan.spacing,
        "postprocessing": model.postprocessing,
    }


@torch.no_grad()
def _verify_export(source: Model, exported: Model, onnx_directory: Path | None) -> None:
    """Raise unless `exported`, and the ONNX files under `onnx_directory`, match `source` in settings and logits."""
    exported_settings = _get_inference_settings(exported)
    for name, expected_value in _get_inference_settings(source).items():
        if exported_settings[name] != expected_value:
            raise WtextError(
                f"The export has {name}={exported_settings[name]}, expected {expected_value}, "
                "so nothing was written. Please report this."
            )
    image = _make_test_input(source.plan)
    for fold, weights in source.weights.items():
        expected = source.build_network(weights)(image)
        logits_by_format = {"checkpoint": exported.build_network(exported.weights[fold])(image)}
        if onnx_directory:
            import onnxruntime

            session = onnxruntime.InferenceSession(onnx_directory / f"fold_{fold}" / _ONNX_FILE)
            logits_by_format["ONNX network"] = torch.from_numpy(session.run(None, {"image": image.numpy()})[0])
        for format_name, logits in logits_by_format.items():
            error = float((logits - expected).abs().max() / expected.abs().max())
            if not error < MAX_RELATIVE_ERROR:  # also true for NaN
                raise WtextError(
                    f"The exported {format_name} of fold {fold} has a relative error of {error:.1%}, "
                    f"expected below {MAX_RELATIVE_ERROR:.1%}, so nothing was written."
                )
