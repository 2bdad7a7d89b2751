"""Semi-supervised and patch-free segmentation for unmodified nnU-Net v2.

The function behind each `wtext` command is an attribute of this package. Its module is imported on first use.
"""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import _nnunet_wtext_hook

from nnunet_wtext.errors import WtextError

if TYPE_CHECKING:
    from nnunet_wtext.benchmark.compare import compare
    from nnunet_wtext.benchmark.demo import demo
    from nnunet_wtext.benchmark.distill import distill
    from nnunet_wtext.benchmark.grid import load_grid
    from nnunet_wtext.benchmark.run import run_benchmark
    from nnunet_wtext.evaluation.folders import evaluate
    from nnunet_wtext.evaluation.metrics import score
    from nnunet_wtext.inference.drafts import write_drafts
    from nnunet_wtext.inference.export import export
    from nnunet_wtext.inference.predict import predict
    from nnunet_wtext.inference.rank import rank
    from nnunet_wtext.inference.segmenter import Segmenter
    from nnunet_wtext.preprocessing.adding import add_labels
    from nnunet_wtext.preprocessing.checks import check_dataset
    from nnunet_wtext.preprocessing.configure import configure
    from nnunet_wtext.preprocessing.importer import add_unlabeled, import_folders, import_task
    from nnunet_wtext.trainers.prepare import prepare

__version__ = "0.3.0"
__all__ = [
    "WtextError",
    "__version__",
    "add_labels",
    "add_unlabeled",
    "check_dataset",
    "compare",
    "configure",
    "demo",
    "distill",
    "evaluate",
    "export",
    "import_folders",
    "import_task",
    "load",
    "load_grid",
    "predict",
    "prepare",
    "rank",
    "run_benchmark",
    "score",
    "write_drafts",
]
_MODULE_BY_FUNCTION = {
    "add_labels": "preprocessing.adding",
    "add_unlabeled": "preprocessing.importer",
    "check_dataset": "preprocessing.checks",
    "compare": "benchmark.compare",
    "configure": "preprocessing.configure",
    "demo": "benchmark.demo",
    "distill": "benchmark.distill",
    "evaluate": "evaluation.folders",
    "export": "inference.export",
    "import_folders": "preprocessing.importer",
    "import_task": "preprocessing.importer",
    "load_grid": "benchmark.grid",
    "predict": "inference.predict",
    "prepare": "trainers.prepare",
    "rank": "inference.rank",
    "run_benchmark": "benchmark.run",
    "score": "evaluation.metrics",
    "write_drafts": "inference.drafts",
}

# Covers interpreters that never read the .pth file, such as a notebook kernel older than the install.
_nnunet_wtext_hook.install()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_FUNCTION[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(
    model: str | PathLike[str],
    *,
    folds: Sequence[int | str] = (),
    checkpoint: str = "checkpoint_final",
    device: str | None = None,
    mirror: bool = True,
    postprocess: bool = True,
    half: bool = True,
) -> "Segmenter":
    """Load a results directory or an export. The parameters correspond to the flags of `wtext predict`."""
    from nnunet_wtext.inference.model import Model
    from nnunet_wtext.inference.segmenter import Segmenter

    loaded_model = Model.from_path(Path(model), folds, checkpoint)
    return Segmenter(loaded_model, device=device, mirror=mirror, postprocess=postprocess, half=half)
