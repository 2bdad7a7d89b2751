"""Compute and time MONAI's surface metrics, for an .npz file of `references`, `predictions` and `spacing`.

MONAI cannot be imported with the torch version that the plugin needs, so this runs in a separate environment:

    python -m venv peer && peer/bin/pip install monai scipy "torch<2.15"
"""

import json
import statistics
import sys
import timeit

import numpy as np
import torch
from monai import metrics
from monai.metrics.utils import get_edge_surface_distance


def main(path: str) -> None:
    """Print the metric values and the median seconds as JSON."""
    arrays = np.load(path)
    spacing = arrays["spacing"].tolist()
    pairs = list(zip(torch.from_numpy(arrays["predictions"]), torch.from_numpy(arrays["references"]), strict=True))

    def compute_metrics() -> list[list[float]]:
        """Return HD95, ASD, ASSD and NSD at 2 mm for each pair, from MONAI's public functions."""
        options = {"include_background": True, "spacing": spacing}
        values = []
        for prediction, reference in pairs:
            batches = (prediction[None, None], reference[None, None])
            hd95 = metrics.compute_hausdorff_distance(*batches, percentile=95, **options)
            asd = metrics.compute_average_surface_distance(*batches, **options)
            assd = metrics.compute_average_surface_distance(*batches, symmetric=True, **options)
            nsd = metrics.compute_surface_dice(*batches, [2.0], **options)
            values.append([float(hd95), float(asd), float(assd), float(nsd)])
        return values

    def compute_distances_once() -> None:
        for prediction, reference in pairs:
            get_edge_surface_distance(prediction, reference, spacing=spacing, symmetric=True)

    result = {"values": compute_metrics()}
    for name, function in (("monai", compute_metrics), ("monai, once", compute_distances_once)):
        result[name] = statistics.median(timeit.repeat(function, number=1, repeat=3))
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
