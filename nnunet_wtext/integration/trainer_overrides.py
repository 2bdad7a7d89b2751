"""Detect what a trainer subclass overrides of nnU-Net's trainer. Each override takes effect or raises an error."""

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_wtext.errors import WtextError

_UNSUPPORTED_METHODS = {
    "get_tr_and_val_datasets": "`do_split`",
    "get_validation_transforms": "`validation_step`",
    "_get_deep_supervision_scales": "`segmentation_loss`",
    "_set_batch_size_and_oversample": "`__init__` and set `oversample_foreground_percent`, or configure batch_size",
    "_maybe_save_checkpoint_best": "`on_epoch_end`",
    "_on_network_built": "`initialize`",
}
"""The methods that the plugin's trainers never call, and what to override in place of each."""


def is_overridden(trainer: object, name: str, base: type = nnUNetTrainer) -> bool:
    """Return whether the class of `trainer` has another attribute `name` than `base`."""
    return getattr(type(trainer), name, None) is not getattr(base, name, None)


def is_loss_overridden(trainer: object) -> bool:
    """Return whether `trainer` changes `_build_loss`, or a loss class that it reads."""
    return any(is_overridden(trainer, name) for name in ("_build_loss", "dice_class", "dc_and_ce_class"))


def check_unsupported_overrides(trainer: nnUNetTrainer, plugin_base: type) -> None:
    """Raise `WtextError` if `trainer` changes something that its base class `plugin_base` never calls or reads."""
    trainer_name = type(trainer).__name__
    mro = type(trainer).__mro__
    shadowed_bases = mro[mro.index(plugin_base) + 1 : mro.index(nnUNetTrainer)]
    if shadowed_bases:
        raise WtextError(
            f"{trainer_name} lists the base class {shadowed_bases[0].__name__} after the plugin's trainer, "
            "which shadows its methods. List it first."
        )
    for method, replacement in _UNSUPPORTED_METHODS.items():
        if is_overridden(trainer, method, plugin_base):
            raise WtextError(
                f"{trainer_name} overrides `{method}`, which the plugin's trainers never call. Override {replacement}."
            )
    if trainer.probabilistic_oversampling:
        raise WtextError(
            f"{trainer_name} sets `probabilistic_oversampling`, which the plugin's trainers do not support. "
            "Set only `oversample_foreground_percent`."
        )
