"""Run real training steps and predictions on fake CUDA tensors, which have shapes and devices but no values.

Mixing devices raises an error, and so does reading a value. This depends on torch's private API, so the tests run it
in a separate process. Its argument is a JSON list of [function name, *arguments], and it prints the results as JSON.
"""

import contextlib
import io
import json
import sys
import weakref
from collections import defaultdict
from unittest import mock

import torch
from nnunetv2.run.run_training import get_trainer_from_args
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nnunet_wtext.inference.predictor import Predictor
from nnunet_wtext.training.batches.data_loader import BatchRequest

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")


def get_node_priority(node):
    """Order autograd nodes by creation, with the leaves' gradient accumulators lowest."""
    return -1 if hasattr(node, "variable") else node._sequence_nr()


@torch.no_grad()
@mock.patch("torch._C._current_graph_task_id", lambda: 1)  # else each node recomputes and keeps a gradient checkpoint
def run_backward(loss):
    """Replace autograd's engine, which needs a real GPU. Later nodes run first, and each frees its saved tensors."""
    pending = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    while pending:
        node = max(pending, key=get_node_priority)
        grad_outputs = pending.pop(node)
        if hasattr(node, "variable"):
            gradient = grad_outputs[0].contiguous()
            node.variable.grad = gradient if node.variable.grad is None else node.variable.grad.add_(gradient)
            continue
        with torch.autocast("cuda", enabled=False):
            grad_inputs = node(*map(grad_outputs.get, range(len(node._input_metadata))))
        if not isinstance(grad_inputs, tuple):
            grad_inputs = (grad_inputs,)
        for (next_node, index), gradient in zip(node.next_functions, grad_inputs, strict=False):
            if next_node is not None and gradient is not None:
                metadata = next_node._input_metadata[index]
                gradient = gradient.sum_to_size(metadata.shape).to(metadata.dtype)
                accumulated = pending[next_node]
                accumulated[index] = gradient + accumulated[index] if index in accumulated else gradient
        del grad_outputs, grad_inputs
        ReleasableSavedTensors.release_unpacked()


class ReleasableSavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Packs each tensor that autograd saves into a list, so that `run_backward` can free it as the engine would."""

    unpacked = []  # noqa: RUF012

    def __init__(self):
        def unpack(holder):
            self.unpacked.append(holder)
            return holder[0]

        super().__init__(lambda tensor: [tensor.detach()], unpack)

    @classmethod
    def release_unpacked(cls):
        """Free the tensors that were unpacked since the last call."""
        while cls.unpacked:
            cls.unpacked.pop().clear()


class MemoryTracker(TorchDispatchMode):
    """Records the peak number of bytes allocated on the GPU."""

    def __init__(self):
        super().__init__()
        self.bytes_by_storage = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                self._track_storage(tensor.untyped_storage())
        return result

    def _track_storage(self, storage):
        if id(storage) not in self.bytes_by_storage:
            self.bytes_by_storage[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.bytes_by_storage.pop, id(storage), None)
            self.peak_bytes = max(self.peak_bytes, sum(self.bytes_by_storage.values()))


def check_fused_sgd_inputs(weights, gradients, momenta, **_):
    """Replace the fused SGD kernel with a check of its devices."""
    assert all(tensor.is_cuda for tensor in (*weights, *gradients, *momenta))


@contextlib.contextmanager
def simulate_gpu():
    """Patch torch, and yield the active `FakeTensorMode`."""
    patches = {
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.nn.Module.to": lambda self, *_, **__: self,
        "torch._fused_sgd_": check_fused_sgd_inputs,
        "torch.Tensor.backward": run_backward,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(mock.patch.object(FakeTensorMode, "__deepcopy__", lambda self, _: self, create=True))
        yield stack.enter_context(FakeTensorMode())


def reinitialize_on_gpu(trainer):
    """Build the network and the optimizer of `trainer` again, from fake CUDA tensors."""
    trainer.device = GPU
    trainer.was_initialized = False
    trainer.use_half_precision = True
    trainer._do_i_compile = lambda: False
    trainer.prepare_labeled_cases = lambda: None
    generator = torch.Generator()
    with torch.device(GPU), mock.patch("torch.Generator", lambda device: generator):
        trainer.initialize()
    trainer.grad_scaler = torch.amp.GradScaler("cuda")


def generate_batch(trainer, step, with_unlabeled):
    """Return the real batch of `step`."""
    return trainer.data_loader.batch_generator.generate_batch(BatchRequest(step, with_unlabeled))


def to_fake_tensors(batch, fake_mode):
    """Convert each tensor of a nested `batch`."""
    return tree_map_only(torch.Tensor, fake_mode.from_tensor, batch)


def make_nnunet_batch(scales, patch_size):
    """Return an uninitialized batch of two for nnU-Net's trainer, with one target per deep supervision scale."""
    targets = []
    for scale in scales:
        shape = [round(size * factor) for size, factor in zip(patch_size, scale, strict=True)]
        targets.append(torch.empty(2, 1, *shape, dtype=torch.int16))
    return {"data": torch.empty(2, 1, *patch_size), "target": targets}


def predict_two_windows(trainer, num_folds):
    """Return the logits of a scan that starts on the host. The functions that must read values are patched."""
    with (
        mock.patch("nnunet_wtext.architectures.padding.PaddingSpec.compute_crop_margins", lambda *_: [0] * 6),
        mock.patch("nnunet_wtext.inference.predictor.is_finite", lambda _: True),
        mock.patch("nnunet_wtext.inference.predictor.get_uniform_value", lambda _: None),
        mock.patch(
            "nnunet_wtext.inference.predictor.compute_gaussian", lambda shape: torch.empty(shape, dtype=torch.half)
        ),
    ):
        depth, height, width = [1, *trainer.plan.patch_size][-3:]
        predictor = Predictor([trainer.model] * num_folds, trainer.plan, [0], GPU)
        return predictor.predict_logits(torch.empty(trainer.plan.num_channels, depth, height, width + 2))


def run_steps(trainer_name, configuration, step_count=5, fold_counts=(1, 2)):
    """Run steps that cover every code path, then predict. Return the names of the accumulated metrics."""
    trainer = get_trainer_from_args("1", configuration, 0, trainer_name, device=CPU)
    trainer.on_train_start()
    batches = [generate_batch(trainer, step, with_unlabeled=step > 0) for step in range(step_count)]
    with simulate_gpu() as fake_mode:
        reinitialize_on_gpu(trainer)
        for batch in batches:
            assert trainer.train_step(to_fake_tensors(batch, fake_mode))["loss"].is_cuda
        trainer.set_deep_supervision_enabled(False)
        for num_folds in fold_counts:
            assert predict_two_windows(trainer, num_folds).is_cuda
    return list(trainer.metric_accumulator._sums)


def measure_patch_free_memory(configuration):
    """Return the peak bytes of a step on the plan's largest input."""
    trainer = get_trainer_from_args("1", configuration, 0, "nnUNetTrainerPatchFree", device=CPU)
    trainer.on_train_start()
    batch = generate_batch(trainer, 0, with_unlabeled=False)
    with simulate_gpu() as fake_mode, MemoryTracker() as tracker, ReleasableSavedTensors():
        reinitialize_on_gpu(trainer)
        for _ in range(2):
            trainer.train_step(to_fake_tensors(batch, fake_mode))
    return tracker.peak_bytes


def measure_peak_memory(configuration):
    """Return the peak bytes of a step of three trainers, and of predicting with one fold and with five."""
    peak_bytes = {}
    for trainer_name in ("nnUNetTrainer", "nnUNetTrainerSupervised", "nnUNetTrainerWTBCP"):
        trainer = get_trainer_from_args("1", configuration, 0, trainer_name, device=CPU)
        is_stock = trainer_name == "nnUNetTrainer"
        if is_stock:
            scales = trainer._get_deep_supervision_scales()
        else:
            trainer.on_train_start()
            batches = [generate_batch(trainer, step, with_unlabeled=True) for step in range(3)]
        with (
            simulate_gpu() as fake_mode,
            MemoryTracker() as tracker,
            ReleasableSavedTensors(),
            mock.patch("torch.Tensor.numpy", lambda _: 0),
        ):
            reinitialize_on_gpu(trainer)
            if is_stock:
                trainer.grad_scaler.step = lambda optimizer: optimizer.step()
                batches = [make_nnunet_batch(scales, trainer.configuration_manager.patch_size)] * 2
            for batch in batches:
                trainer.train_step(batch if is_stock else to_fake_tensors(batch, fake_mode))
            peak_bytes[trainer_name] = tracker.peak_bytes
            if trainer_name == "nnUNetTrainerSupervised":
                trainer.set_deep_supervision_enabled(False)
                for num_folds in (1, 5):
                    tracker.peak_bytes = 0
                    predict_two_windows(trainer, num_folds)
                    peak_bytes[f"{num_folds} fold(s)"] = tracker.peak_bytes
    return peak_bytes


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        results = [globals()[function_name](*arguments) for function_name, *arguments in json.loads(sys.argv[1])]
    print(json.dumps(results))
