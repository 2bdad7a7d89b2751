"""Networks in plain torch, for 2D and 3D alike. Saved plans name these classes, so they must not move."""

from nnunet_wtext.architectures.haar_unet import HaarUNet
from nnunet_wtext.architectures.patch_free import PatchFreeNet
from nnunet_wtext.architectures.xnet_plus import XNetPlus

__all__ = ["HaarUNet", "PatchFreeNet", "XNetPlus"]
