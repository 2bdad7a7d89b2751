"""The base class of methods that train a second network, the peer, beside the student."""

import copy

from torch import nn

from nnunet_wtext.checkpoints.schema import TrainingState
from nnunet_wtext.integration.pretrained_argument import get_pretrained_weights_path
from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.semi_supervised import SemiSupervisedTrainer
from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.optimizers import merge_optimizer
from nnunet_wtext.training.run import pretrained
from nnunet_wtext.training.semi.teacher import Labeler


class TwoNetworkTrainer(SemiSupervisedTrainer):
    """Adds a peer with the student's architecture and other initial weights. Only the student is used to predict."""

    peer_model: nn.Module
    """The peer, without wrappers."""
    peer_network: nn.Module
    """`peer_model`, wrapped as `network` is. Pass it to `losses`."""
    peer_labeler: Labeler
    """Pass it, or `student_labeler`, to `pseudo_labelled` or `predict_soft_labels`."""
    student_labeler: Labeler

    def initialize(self) -> None:
        """Build the student, then the peer, whose parameters join `optimizer`."""
        super().initialize()
        self.peer_model = self._build_model()  # the random stream continues, so its weights differ
        self.peer_network = self._wrap_model(self.peer_model)
        if pretrained_path := get_pretrained_weights_path():
            pretrained.load_pretrained_weights(pretrained_path, self.peer_model)
        self.trained_models.append(self.peer_model)
        self.peer_labeler = Labeler(self.peer_model, self._do_i_compile())
        self.student_labeler = Labeler(self.model, self._do_i_compile())

        # `configure_optimizers`, which a subclass may override, reads the parameters of `model` or `network`.
        peer_trainer = copy.copy(self)
        peer_trainer.model = self.peer_model
        peer_trainer.network = self.peer_network
        peer_optimizer, _ = peer_trainer.configure_optimizers()
        merge_optimizer(self.optimizer, peer_optimizer)

    def supervised_step(self, labelled: Batch) -> Terms:
        """Backpropagate both networks' losses on `labelled`, and return their terms."""
        terms = self.backpropagate(self.losses(labelled))
        return terms | self.backpropagate(self.losses(labelled, self.peer_network), prefix="peer ")

    def build_teacher(self) -> Labeler:
        """Return the peer, which replaces the moving average in the logs and the montages."""
        return self.peer_labeler

    def on_train_epoch_start(self) -> None:
        """Switch both networks to training mode."""
        super().on_train_epoch_start()
        self.peer_network.train()

    def on_validation_epoch_start(self) -> None:
        """Switch both networks to evaluation mode."""
        super().on_validation_epoch_start()
        self.peer_network.eval()

    def state(self) -> TrainingState:
        """Return the inherited state, with the peer's weights."""
        return {**super().state(), "peer_weights": self.peer_model.state_dict()}

    def restore(self, state: TrainingState) -> None:
        """Load the inherited state, and the peer's weights."""
        super().restore(state)
        self.peer_model.load_state_dict(state["peer_weights"])
