"""The trainers, and their base classes.

Each class extends the one before it:

    nnUNetTrainer
    base.BaseTrainer                       set-up: plan, network, optimizer, split and samplers
    checkpointing.CheckpointingTrainer     saving and resuming
    lifecycle.LifecycleTrainer             nnU-Net's run and epoch hooks, and the final validation
    adapter.WtextTrainer                   the training step, and the hooks that a method overrides
    semi_supervised.SemiSupervisedTrainer  unlabeled scans, the warm-up and the teacher

Two classes extend the last, and a method may combine them:

    baseline.BaselineTrainer               WT-BCP's network
    two_networks.TwoNetworkTrainer         a second trained network
"""
