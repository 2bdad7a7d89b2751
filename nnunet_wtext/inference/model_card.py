"""The model card of an export."""

import shlex

from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.datasets.label_table import get_user_labels
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.inference.model import Model
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.utils.files import Json, escape_markdown


def render_model_card(model: Model, versions: dict[str, str], *, for_default_nnunet: bool, onnx: bool) -> str:
    """Return the Markdown text of MODEL_CARD.md.

    Args:
        model: The exported model.
        versions: The version of each package that wrote the export.
        for_default_nnunet: Add the instructions for nnU-Net without the plugin.
        onnx: Add the instructions for network.onnx.
    """
    lines = [f"# {escape_markdown(model.plan.dataset_name)}", ""]
    lines += _render_settings_table(model, versions)
    lines += [
        "",
        "## Use",
        "",
        "With nnunet_wtext installed:",
        "",
        "    wtext predict -m THIS_FOLDER -i SCANS -o MASKS",
    ]
    if for_default_nnunet:
        lines += _render_nnunet_usage(model, versions["nnunetv2"])
    if onnx:
        lines += _render_onnx_usage(model)
    lines += [
        "",
        "## Limits",
        "",
        "For research. The export was checked against its source model, not against any scan. Measure its",
        "accuracy on your own scanners and patients before you rely on it.",
    ]
    return "\n".join(lines) + "\n"


def _render_settings_table(model: Model, versions: dict[str, str]) -> list[str]:
    plan = model.plan
    dataset_json = plan.description
    channel_names = dataset_json.get("channel_names") or dataset_json["modality"]
    settings = {
        "Trained by": plan.trainer or model.trainer_name,
        "Configuration": plan.name,
        "Folds": ", ".join(model.weights),
        "Channels": ", ".join(f"{int(index):04d}: {name}" for index, name in channel_names.items()),
        "Labels": _format_labels(get_user_labels(dataset_json)),
        "Labels of the network, as nnU-Net and ONNX give them": _format_labels(dataset_json["labels"]),
        "Spacing (mm)": plan.spacing,
        "Network input (voxels)": plan.patch_size,
        "Mirrored axes in prediction": list(model.mirror_axes or ()) or "none",
        "Network labels of which only the largest component is kept": ", ".join(map(str, model.postprocessing))
        or "none",
        "Labelled cases in the dataset": dataset_json.get("numTraining", "not stated"),
        "Model-labelled cases among them": len(LabelProvenance.from_dataset_json(dataset_json).model_labeled),
        "Licence of the training data": dataset_json.get("licence", "not stated"),
        "Exported with": ", ".join(f"{package} {version}" for package, version in versions.items()),
    }
    rows = [f"| {name} | {escape_markdown(str(value))} |" for name, value in settings.items()]
    return ["| | |", "| --- | --- |", *rows]


def _format_labels(labels: Json) -> str:
    return ", ".join(f"{value}: {name}" for name, value in labels.items())


def _render_nnunet_usage(model: Model, nnunet_version: str) -> list[str]:
    command = f"nnUNetv2_predict_from_modelfolder -m THIS_FOLDER -i SCANS -o MASKS -f {shlex.join(model.weights)}"
    minor_version = ".".join(nnunet_version.split(".")[:2])
    lines = [
        "",
        f"With nnunetv2 {minor_version} or later alone, on scans named CASE_0000, CASE_0001, ...:",
        "",
        f"    {command}",
    ]
    if model.postprocessing:
        lines += ["", "That command keeps all components."]
    geometry = model.plan.reader_geometry
    if not ReaderGeometry(geometry.nearest_nnunet_reader).orientation_code:
        orientation = geometry.orientation_code or "the training scans were"
        reference = geometry.reference_orientation
        if reference and reference.slice_axis is not None:
            ordinal = ("first", "second", "third")[reference.slice_axis]
            orientation += f", with the slices along their {ordinal} axis"
        lines += ["", f"That command does not reorient. Store the scans as {orientation}."]
    return lines


def _render_onnx_usage(model: Model) -> list[str]:
    lines = [
        "",
        "Each network.onnx maps `image` (1, channels, network input) to `logits` on the same grid. Crop,",
        "normalise and resample the scan first, as plans.json says.",
    ]
    if model.plan.num_dimensions != 3:
        return lines
    network = model.build_network(next(iter(model.weights.values())))
    padding_spec = as_segmentation_network(network).padding_spec
    if padding_spec:
        lines += [
            "",
            "It takes smaller inputs too, and padding changes its logits. Pad the scan evenly with zeros, to",
            "the smallest size that the shape of `image` allows (each n at least 2), and at least to",
            f"{padding_spec.min_shape}.",
        ]
    return lines
