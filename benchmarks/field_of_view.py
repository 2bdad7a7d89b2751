"""Measure how much Dice a model loses when the field of view changes.

    python benchmarks/field_of_view.py MODEL IMAGES MASKS

At each of its six faces in turn, a scan is cropped by a third, or reflect-padded by a third. Dice is computed on the
region that both versions contain, and is compared with the Dice of the original scan's prediction in that region.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import nnunet_wtext
from nnunet_wtext.utils.dice import compute_mask_dice


def iterate_scores(model: Path, images: Path, masks: Path) -> Iterator[tuple[str, int, str, float, float]]:
    """Yield (change, axis, case, original Dice, changed Dice) for each face and label. Dice is from 0 to 100."""
    segmenter = nnunet_wtext.load(model)
    for mask_path in sorted(masks.glob("*.nii.gz")):
        case_name = mask_path.name.removesuffix(".nii.gz")
        mask = nibabel.load(mask_path)
        reference = np.asarray(mask.dataobj)
        channel_paths = sorted(images.glob(f"{case_name}_????.nii.gz"))
        scan = np.stack([nibabel.load(path).get_fdata() for path in channel_paths], axis=-1)
        original_prediction = segmenter.predict(scan, affine=mask.affine)
        for axis, at_start in itertools.product(range(3), (True, False)):
            size = scan.shape[axis]
            before, after = (size // 3, 0) if at_start else (0, size // 3)
            leading_slices = (slice(None),) * axis
            cropped_region = (*leading_slices, slice(before, size - after))
            unpadded_region = (*leading_slices, slice(before, before + size))
            pad_widths = [(0, 0)] * scan.ndim
            pad_widths[axis] = (before, after)
            padded_prediction = segmenter.predict(np.pad(scan, pad_widths, "reflect"), affine=mask.affine)
            variants = {
                "cropped": (cropped_region, segmenter.predict(scan[cropped_region], affine=mask.affine)),
                "padded": (..., padded_prediction[unpadded_region]),
            }
            for change, (region, prediction) in variants.items():
                for label in np.unique(reference[region])[1:]:
                    label_mask = reference[region] == label
                    original_dice = compute_mask_dice(original_prediction[region] == label, label_mask)
                    changed_dice = compute_mask_dice(prediction == label, label_mask)
                    yield change, axis, case_name, 100 * original_dice, 100 * changed_dice


def build_report(model: Path, images: Path, masks: Path) -> str:
    """Return a table of the mean Dice lost to each change, overall and per axis."""
    table = pd.DataFrame(
        iterate_scores(model, images, masks), columns=["change", "axis", "case", "original", "changed"]
    )
    table["lost"] = table["original"] - table["changed"]
    by_axis = table.pivot_table("lost", "change", "axis").add_prefix("lost along axis ")
    return table.groupby("change")[["original", "changed", "lost"]].mean().join(by_axis).round(1).to_string()


if __name__ == "__main__":
    print(build_report(*map(Path, sys.argv[1:])))
