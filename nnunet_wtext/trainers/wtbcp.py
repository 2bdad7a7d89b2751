"""WT-BCP (Zhang et al.): copy-paste self-training of a wavelet network."""

from dataclasses import replace

from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.losses.consistency import compute_side_losses
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.wavelet import make_wavelet_architecture
from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.bcp import nnUNetTrainerBCP
from nnunet_wtext.training.batches.batch import Batch


class nnUNetTrainerWTBCP(nnUNetTrainerBCP):
    """Trains as BCP does, on a network with an optional wavelet stem and low- and high-frequency side branches."""

    def adapt(self, plan: Plan) -> Plan:
        """Return `plan` with the wavelet network that the options describe."""
        return replace(plan, architecture=make_wavelet_architecture(plan.architecture, plan.options))

    def loss_terms(self, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """Add each side branch's loss, and their consistency with the main output, whose warm-up weight is 0."""
        terms = super().loss_terms(outputs, batch)
        if not outputs.sides:
            return terms
        side_losses = compute_side_losses(self.criterion, outputs.main[0], outputs.sides, batch.target, batch.weight)
        consistency_weight = self.options.consistency_weight if self.teacher else 0.0
        terms["consistency"] = (consistency_weight, side_losses.pop("consistency"))
        for name, value in side_losses.items():
            terms[name] = (self.options.side_weight, value)
        return terms
