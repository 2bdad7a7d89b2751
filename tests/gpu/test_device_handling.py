"""GPU memory budgets, cuDNN tuning and compilation, tested on a CPU."""

import pytest
import torch

from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predictor import Predictor
from nnunet_wtext.plans.whole_volume import compute_activation_budget, count_activations, plan_whole_volume
from nnunet_wtext.preprocessing.configure import configure
from tests.helpers import CPU, make_trainer, start_trainer


def test_patch_free_plan_keeps_explicit_batch_size_and_budgets_per_gpu(dataset):
    fingerprint = {"spacings": [[1, 1, 1]], "shapes_after_crop": [[149, 187, 160]]}
    default_plan = configure(1, "a", {"memory_gb": 4}).plan
    explicit_plan = configure(1, "b", {"memory_gb": 4, "batch_size": 2}).plan
    one_gpu = plan_whole_volume(default_plan, fingerprint, 1)
    two_gpus = plan_whole_volume(default_plan, fingerprint, 2)
    explicit_batch = plan_whole_volume(explicit_plan, fingerprint, 1)
    assert (one_gpu.batch_size, two_gpus.batch_size, explicit_batch.batch_size) == (1, 2, 2)
    assert one_gpu.patch_size == two_gpus.patch_size == explicit_batch.patch_size
    assert count_activations(one_gpu.architecture, one_gpu.patch_size, 1, 3) <= compute_activation_budget(default_plan)


@pytest.mark.parametrize("kind, expected", [("BCP", True), ("PatchFree", False)])
def test_whole_volume_networks_disable_cudnn_benchmark(dataset, monkeypatch, kind, expected):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    trainer = start_trainer(kind)
    assert torch.backends.cudnn.benchmark == expected
    torch.backends.cudnn.benchmark = True
    Predictor([trainer.model], trainer.plan, None, CPU)
    assert torch.backends.cudnn.benchmark == expected


def test_teacher_half_batch_keeps_compiled_graphs_static(dataset, monkeypatch):
    original_compile = torch.compile
    graph_inputs = []

    def record_inputs(graph, example_inputs):
        graph_inputs.append(example_inputs)
        return graph

    def compile_with_recording(module, **options):
        return original_compile(module, backend=record_inputs, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_with_recording)
    trainer = make_trainer("BCP", base="2d", patch_size=8, batch_size=4, warmup=0, paste_share=0)
    trainer._do_i_compile = lambda: True
    trainer.on_train_start()
    trainer.is_foreground_rare = False
    for paste_share in (0, 1):
        trainer.options = trainer.options.model_copy(update={"paste_share": paste_share})
        trainer.train_step(next(trainer.dataloader_train))
    assert len(graph_inputs) == 3
    for inputs in graph_inputs:
        assert all(isinstance(value, torch.Tensor) for value in inputs)  # a dynamic size would be a SymInt


def test_logits_accumulate_on_host_after_out_of_memory_error(trained):
    model = Model.from_path(trained("BCP"))
    image = torch.randn(1, 40, 20, 20)
    expected = model.build_predictor(CPU).predict_logits(image)
    predictor = model.build_predictor(CPU, networks=[model.build_network(model.weights["0"]) for _ in range(2)])
    original_method = predictor._predict_sliding_window
    calls = []

    def fail_on_first_call(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == 1:
            raise torch.OutOfMemoryError
        return original_method(*arguments, **keywords)

    predictor._predict_sliding_window = fail_on_first_call
    torch.testing.assert_close(predictor.predict_logits(image), expected, atol=0.05, rtol=0.01)
    assert len(calls) == 2
