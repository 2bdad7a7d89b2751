"""The supervised baseline, for a like-for-like comparison with WT-BCP."""

from dataclasses import replace

from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.wavelet import apply_stem_option
from nnunet_wtext.trainers.adapter import WtextTrainer


class nnUNetTrainerSupervised(WtextTrainer):
    """Trains on the labeled cases only, with the network, optimizer and augmentation of WT-BCP."""

    def adapt(self, plan: Plan) -> Plan:
        """Return `plan` with the stem that the option `stem` names."""
        return replace(plan, architecture=apply_stem_option(plan.architecture, plan.options))
