"""Describe the wavelet networks that wrap the plans' U-Net."""

from collections.abc import Sequence

from nnunet_wtext.architectures.xnet_plus import MIN_STAGES
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.options import Options
from nnunet_wtext.plans.topology import Architecture

MIN_HAAR_PATCH_SIDE = 96
"""On smaller patches a structure spans so few voxels that the full-resolution stage is worth its cost."""


def get_default_stem(patch_size: Sequence[int]) -> str:
    """Return "haar" if two sides of the patch have at least `MIN_HAAR_PATCH_SIDE` voxels, and otherwise "plain"."""
    return "haar" if sorted(patch_size)[-2] >= MIN_HAAR_PATCH_SIDE else "plain"


def make_wavelet_architecture(unet: Architecture, options: Options) -> Architecture:
    """Return XNet-Plus if `options.branches` names side branches, and otherwise the network for `options.stem`."""
    return make_xnet_plus_architecture(unet, options) if options.branches else apply_stem_option(unet, options)


def apply_stem_option(unet: Architecture, options: Options) -> Architecture:
    """Wrap `unet` in `HaarUNet` if `options.stem` is "haar", unless it is too shallow or not one of nnU-Net's."""
    if options.stem == "haar" and _is_supported_backbone(unet):
        return _wrap_backbone(unet, "HaarUNet")
    return unet


def make_xnet_plus_architecture(unet: Architecture, options: Options) -> Architecture:
    """Wrap `unet` in `XNetPlus`, with the side branches and the wavelet of `options`."""
    if not _is_supported_backbone(unet):
        raise WtextError(
            f"XNet-Plus needs a plain or ResEnc U-Net of {MIN_STAGES} stages or more, and the plans have "
            f"{unet['network_class_name']} with {unet['arch_kwargs'].get('n_stages', 0)}. "
            "Use a larger patch_size, or nnUNetTrainerBCP."
        )
    return _wrap_backbone(unet, "XNetPlus", branches=list(options.branches), wavelet=options.wavelet)


def _is_supported_backbone(unet: Architecture) -> bool:
    is_nnunet_class = unet["network_class_name"].endswith((".PlainConvUNet", ".ResidualEncoderUNet"))
    return is_nnunet_class and unet["arch_kwargs"]["n_stages"] >= MIN_STAGES


def _wrap_backbone(unet: Architecture, class_name: str, **extra_kwargs: object) -> Architecture:
    return {
        "network_class_name": f"nnunet_wtext.architectures.{class_name}",
        "arch_kwargs": unet["arch_kwargs"] | {"backbone": unet["network_class_name"], **extra_kwargs},
        "_kw_requires_import": [*unet["_kw_requires_import"], "backbone"],
    }
