"""Build a network through a trainer's `build_network_architecture`."""

import inspect
from typing import Any

from torch import nn

from nnunet_wtext.plans.plan import Plan


def build_trainer_network(
    trainer: Any, plans_manager: Any, configuration_manager: Any, plan: Plan, *, deep_supervision: bool
) -> nn.Module:
    """Call the method of `trainer`, a class or an instance, in either signature that nnU-Net accepts."""
    if "plans_manager" in inspect.signature(trainer.build_network_architecture).parameters:
        arguments = [plans_manager, configuration_manager]
    else:  # before nnU-Net 2.7
        arguments = [
            configuration_manager.network_arch_class_name,
            configuration_manager.network_arch_init_kwargs,
            configuration_manager.network_arch_init_kwargs_req_import,
        ]
    return trainer.build_network_architecture(
        *arguments, plan.num_channels, plan.labels.num_segmentation_heads, enable_deep_supervision=deep_supervision
    )
