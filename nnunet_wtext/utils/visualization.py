"""Plot slices with their masks."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nnunet_wtext.utils.slice_overlay import SliceOverlay


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, so that matplotlib does not parse `text` as a formula."""
    return text.replace("$", r"\$")


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG file at 100 dpi."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def plot_montage(overlays: Sequence[SliceOverlay], num_columns: int) -> Figure:
    """Plot `overlays` in a grid, row by row, with colored labels over the gray image."""
    num_rows = math.ceil(len(overlays) / num_columns)
    figure = Figure(figsize=(2.8 * num_columns, 3 * num_rows))
    figure.subplots_adjust(left=0.01, bottom=0.01, right=0.99, top=1 - 0.14 / num_rows, wspace=0.05, hspace=0.2)
    for index, (title, image, labels, aspect) in enumerate(overlays, start=1):
        axes = figure.add_subplot(num_rows, num_columns, index)
        imshow_options: dict[str, Any] = {"origin": "lower", "aspect": aspect, "interpolation": "nearest"}
        vmin, vmax = np.percentile(image, [0.5, 99.5])
        axes.imshow(image, cmap="gray", vmin=vmin, vmax=vmax, **imshow_options)
        color_indices = np.ma.array((labels.astype(int) - 1) % 10, mask=labels == 0)
        axes.imshow(color_indices, cmap="tab10", vmin=0, vmax=10, alpha=0.6, **imshow_options)
        axes.set_axis_off()
        axes.set_title(escape_mathtext(title), fontsize=9)
    return figure
