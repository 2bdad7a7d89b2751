"""The table between the values, colours or segment names of the user's masks and nnU-Net's labels."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from nnunet_wtext.io.mask_codes import COLOR_FLAG, convert_codes_to_colors, format_code

LABEL_TABLE_KEY = "label_table"
"""The key of dataset.json that maps the user's values and colours to labels. It applies in both directions."""
RENUMBERED_KEY = "renumbered"
"""A key in the same format that applies only when masks are read. Stored datasets and models may have it."""
INTERPOLATED_KEY = "interpolated_masks"


class LabelTable(NamedTuple):
    """The labels of a dataset, and the codes (see `mask_codes`) that the user's masks have for them.

    A class whose value is a valid class label keeps it. So, apart from the ignore label, one table reads both the
    user's masks and those that nnU-Net writes.
    """

    by_name: Mapping[str, int]
    """The label of each segment name."""
    values: Collection[int] | None
    """The valid labels. None allows any."""
    label_by_code: Mapping[int, int] = {}
    """The codes that differ from their labels."""
    is_interpolated: bool = False
    """Whether the masks blend the codes at the edges of their classes."""
    restores_codes: bool = True
    """Whether outputs have the user's codes. Otherwise they have labels."""

    @property
    def has_colors(self) -> bool:
        """Whether the user's masks are colour pictures."""
        return any(code >= COLOR_FLAG for code in self.label_by_code)

    @property
    def user_codes(self) -> set[int]:
        """The codes that the user's masks have."""
        return {*self.label_by_code, *(set(self.values or ()) - set(self.label_by_code.values()))}

    def get_code(self, label: int) -> int:
        """Return the code that outputs have for `label`."""
        codes = [code for code, mapped_label in self.label_by_code.items() if mapped_label == label]
        return min(codes) if codes and self.restores_codes else label

    def get_user_value(self, label: int) -> int | str:
        """Return the value, or the colour as "#rrggbb", that outputs have for `label`."""
        return format_code(self.get_code(label), as_color=self.has_colors)

    def encode_mask(self, mask: np.ndarray, *, supports_colors: bool = True) -> np.ndarray:
        """Convert a `mask` of labels to the user's values, or to (3, *mask.shape) colours.

        If the user has colours and the output cannot store them, which `supports_colors` says, the labels are kept.
        """
        if not (self.label_by_code and self.restores_codes) or (self.has_colors and not supports_colors):
            return mask
        codes = np.array([self.get_code(label) for label in range(int(mask.max()) + 1)])
        if self.has_colors:
            return convert_codes_to_colors(codes).astype(np.uint8).T[:, mask]
        if codes.min() < 0:
            return codes.astype(np.int32)[mask]
        encoded = codes.astype(np.uint16)[mask]
        return encoded.astype(np.uint8) if encoded.max() < 256 else encoded
