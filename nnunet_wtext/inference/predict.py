"""Segment scan files into mask files: the function behind `wtext predict`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from nnunet_wtext.checkpoints.model_directory import PLANS_FILE
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.label_table import write_labels_sidecar
from nnunet_wtext.errors import DataError, ValidationIssue, WriteError, format_name_list
from nnunet_wtext.inference.directory_labels import check_directory_labels
from nnunet_wtext.inference.masks import MaskWriter
from nnunet_wtext.inference.model import Model, PreprocessedInput
from nnunet_wtext.inference.outputs import CaseOutput, write_ensembling_json
from nnunet_wtext.inference.pipeline import find_input_cases, process_cases
from nnunet_wtext.inference.summary import QualityReport, assess_prediction, write_overlays
from nnunet_wtext.inference.summary_table import write_summary
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.formats import READABLE_ENDINGS, WRITABLE_ENDINGS, get_mask_file_ending, split_file_ending
from nnunet_wtext.io.mask_source import compute_location_hash
from nnunet_wtext.utils.runtime import find_device

_FILE_ENDINGS = (
    *READABLE_ENDINGS,
    *(".dcm", ".dicom", ".ima", ".img", ".raw", ".mgz", ".mgh", ".npy", ".npz", ".mat", ".gif", ".webp"),
    *(".stl", ".obj", ".ply", ".vtk", ".vti", ".vtp", ".zip", ".csv", ".json", ".pdf"),
)
"""An output with one of these endings is meant as a file, not as a directory."""


@dataclass(frozen=True)
class PredictionResult:
    """The outcome of `predict`."""

    masks: dict[str, Path]
    """The path of each mask, by case name."""
    findings: list[ValidationIssue]
    """Errors and warnings. A fatal one means that a file, usually a mask, was not written."""
    flags: dict[str, list[str]]
    """The reasons to review a mask, by case name."""


def predict(
    model: Path,
    source: Path,
    output: Path,
    *,
    cases: Collection[str] | None = None,
    folds: Sequence[int | str] = (),
    checkpoint: str = FINAL,
    device: str | None = None,
    mirror: bool = True,
    probabilities: bool = False,
    memory_mb: int = 256,
    overwrite: bool = False,
    overlays: bool = False,
    postprocess: bool = True,
    half: bool = True,
) -> PredictionResult:
    """Segment the scans in `source`. A scan that fails is reported in the result, and the others continue.

    Args:
        model: A results directory, one of its fold directories, or an export.
        source: A scan, or a directory of scans.
        output: A directory, which also gets summary.csv, or the mask file of a single scan.
        cases: The names of the cases to segment. Defaults to all in `source`. An unknown name is an error.
        folds: The folds to ensemble. Defaults to all finished numbered folds, else "all".
        checkpoint: The name of the checkpoint in each fold directory.
        device: Defaults to CUDA if it is available, else the CPU.
        mirror: Apply the model's test-time mirroring.
        probabilities: Also write the files that `nnUNetv2_ensemble` reads.
        memory_mb: The bound on the working memory of resampling.
        overwrite: Also replace files that wtext did not write, wrote for another scan, or that were modified since.
        overlays: Also write overlays.pdf.
        postprocess: Apply the post-processing that `nnUNetv2_find_best_configuration` chose.
        half: Use half precision if the device supports it. Otherwise compute in float32.
    """
    source = Path(source)
    output = Path(output)
    torch_device = find_device(device)
    loaded_model = Model.from_path(model, folds, checkpoint)
    plan = loaded_model.plan
    postprocessing = loaded_model.postprocessing if postprocess else []
    writer = MaskWriter(plan, max_slab_bytes=memory_mb * 2**20, postprocessing=postprocessing)

    all_cases, warnings = find_input_cases(source, plan, exclude=output)
    selected_cases = _select_cases(all_cases, cases, source)
    required_ending = None if plan.reader_geometry.is_supported else plan.file_ending
    mask_paths = _get_mask_paths(selected_cases, source, output, required_ending)
    _check_inputs_are_kept(all_cases, mask_paths.values())
    is_directory_output = output not in mask_paths.values()
    if is_directory_output:
        check_directory_labels(output, plan.description, mask_paths.values() if overwrite else ())
    case_outputs = {
        case.name: CaseOutput(mask_paths[case.name], overwrite, source_id=compute_location_hash(case.images[0]))
        for case in selected_cases
    }
    predictor = loaded_model.build_predictor(torch_device, mirror=mirror, half=half)
    for case_output in case_outputs.values():
        case_output.mark_stale()
    if probabilities:
        for directory in {path.parent for path in mask_paths.values()}:
            warnings += write_ensembling_json(directory / PLANS_FILE, plan.to_json(), overwrite)
            warnings += write_ensembling_json(directory / DATASET_JSON, plan.description, overwrite)

    reports: dict[str, QualityReport] = {}

    def read_case(case: Case) -> PreprocessedInput:
        image, properties = loaded_model.preprocess_case(case)
        case_outputs[case.name].claim_files(properties)
        return image, properties

    def predict_case(case: Case, preprocessed: PreprocessedInput) -> tuple[PreprocessedInput, Tensor]:
        image, _ = preprocessed
        if predictor.is_patch_free and not predictor.fits_one_window(image):
            problem = "is larger than the model's canvas, so it was segmented in overlapping windows"
            warnings.append(ValidationIssue(case.images[0], problem, "none needed; it is only slower", fatal=False))
        return preprocessed, predictor.predict_logits(image)

    def write_case(case: Case, prediction: tuple[PreprocessedInput, Tensor]) -> Path:
        preprocessed, logits = prediction
        _, properties = preprocessed
        mask, probability_maps = writer.convert_logits_to_mask(logits, properties, probabilities)
        path = case_outputs[case.name].write_files(partial(writer.save_mask, mask, probability_maps, properties))
        reports[case.name] = assess_prediction(loaded_model, preprocessed, logits, mask, with_overlay=overlays)
        return path

    masks, failures = process_cases(selected_cases, read_case, predict_case, write_case, progress_label="Predicting")
    for case in selected_cases:
        if case.name not in reports:
            failure_flags = [f"no mask: it {issue.problem}" for issue in failures if issue.path in case.images]
            reports[case.name] = QualityReport(failure_flags or ["no mask"])
        if isinstance(case.images[0], DicomSeries):
            reports[case.name].measurements["series_uid"] = case.images[0].uid

    try:
        if is_directory_output:
            warnings += write_summary(output, plan, reports, mask_paths, overwrite)
        if is_directory_output and masks:
            write_labels_sidecar(output, plan.description)
        if overlays:
            warnings += write_overlays(output if is_directory_output else output.parent, reports, overwrite)
    except WriteError as error:  # raising it would hide which masks failed
        failures.append(error.issue)
    flags = {name: report.flags for name, report in reports.items() if report.flags}
    return PredictionResult(masks=masks, findings=warnings + failures, flags=flags)


def _select_cases(cases: list[Case], names: Collection[str] | None, source: Path) -> list[Case]:
    """Return the `cases` with one of `names`, or all of them if that is None."""
    if names is None:
        return cases
    selected_names = set(names)
    known_names = [case.name for case in cases]
    if unknown_names := sorted(selected_names.difference(known_names)):
        problem = f"has no case named {format_name_list(unknown_names)}"
        raise DataError(ValidationIssue(source, problem, f"choose from {format_name_list(known_names)}"))
    return [case for case in cases if case.name in selected_names]


def _get_mask_paths(cases: Sequence[Case], source: Path, output: Path, required_ending: str | None) -> dict[str, Path]:
    """Return the mask path of each case, which repeats the subdirectory and the format of its scan.

    `required_ending` overrides the format, for a model whose nnU-Net writer supports no other.
    """
    output_ending = None if output.is_dir() else split_file_ending(output)[1]
    mask_endings = (*WRITABLE_ENDINGS, required_ending) if required_ending else WRITABLE_ENDINGS
    if output_ending in mask_endings:
        if len(cases) != 1:
            problem = f"names one file, but there are {len(cases)} scans"
            raise DataError(ValidationIssue(output, problem, "pass a directory as the output"))
        return {cases[0].name: output}
    if output_ending in _FILE_ENDINGS or output.is_file():
        problem = f"names a file with the ending '{output_ending}', in which a mask cannot be written"
        fix = f"pass a directory, or a file that ends in one of {', '.join(mask_endings)}"
        raise DataError(ValidationIssue(output, problem, fix))

    mask_paths = {}
    for case in cases:
        scan_path = case.images[0]
        subdirectories = scan_path.parent.relative_to(source).parts if source.is_dir() else ()
        stem = case.name.removeprefix("".join(f"{name}_" for name in subdirectories))
        file_ending = required_ending or get_mask_file_ending(split_file_ending(scan_path)[1])
        mask_paths[case.name] = output.joinpath(*subdirectories, stem + file_ending)
    return mask_paths


def _check_inputs_are_kept(cases: Sequence[Case], mask_paths: Collection[Path]) -> None:
    """Raise `DataError` if one of `mask_paths` is an image of one of `cases`."""
    input_paths = {path.resolve() for case in cases for path in case.images}
    for path in mask_paths:
        if path.resolve() in input_paths:
            problem = "is an input scan, which its mask would replace"
            raise DataError(ValidationIssue(path, problem, "choose another output"))
