"""Plot masks over their scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from nnunet_wtext.datasets.dataset_json import DatasetJson
from nnunet_wtext.evaluation.declarations import build_mask_reader, find_dataset_json, find_label_table
from nnunet_wtext.io.masks import align_mask_to_scan
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.utils.slice_overlay import extract_slice_overlay
from nnunet_wtext.utils.visualization import plot_montage


class OverlayRow(NamedTuple):
    """One scan, and the masks to show on it."""

    title: str
    image_path: Path
    mask_paths: Mapping[str, Path]
    """By column title. The first is the reference."""


def plot_overlays(rows: Sequence[OverlayRow], dataset_json: DatasetJson | None = None) -> Figure:
    """Plot each row's masks side by side, on the slice with the most reference foreground.

    `dataset_json` declares the labels of the masks. By default they are found as `evaluate` finds them.
    """
    reference_paths = [next(iter(row.mask_paths.values())) for row in rows]
    prediction_paths = [path for row in rows for path in list(row.mask_paths.values())[1:]]
    if dataset_json is None:
        dataset_json = find_dataset_json(reference_paths[0].parent, [path.parent for path in prediction_paths], None)
    table = find_label_table(dataset_json, reference_paths, prediction_paths)
    overlays = []
    for row in rows:
        scan = read_scan(row.image_path)
        ras_scan = scan.reorient_to_ras()
        masks = {}
        for column_title, path in row.mask_paths.items():
            read_labels = build_mask_reader(path.parent, dataset_json, table, is_prediction=path in prediction_paths)
            masks[column_title] = align_mask_to_scan(read_labels(path), scan).reorient_to_ras().voxels[0]
        reference_mask = next(iter(masks.values()))
        for column_title, mask in masks.items():
            title = f"{row.title}\n{column_title}"
            overlays.append(extract_slice_overlay(title, ras_scan.voxels[0], mask, ras_scan.spacing, reference_mask))
    return plot_montage(overlays, len(rows[0].mask_paths))
