"""Each command's arguments reach its function."""

import inspect
import pkgutil
from pathlib import Path

import pytest

from tests.helpers import run_wtext


class FunctionCalled(Exception):
    """Stops a command when it calls its function."""


@pytest.mark.parametrize(
    "command, function_name, expected",
    [
        (
            "import t --id 7 --unlabeled u --groups g --split s --keep-labels 2",
            "preprocessing.importer.import_task",
            {
                "source": Path("t"),
                "dataset_id": 7,
                "unlabeled": Path("u"),
                "groups": Path("g"),
                "split": Path("s"),
                "keep_labels": 2,
            },
        ),
        (
            "import --id 7 --unlabeled u --groups g",
            "preprocessing.importer.add_unlabeled",
            {"id_or_name": 7, "folder": Path("u"), "groups": Path("g")},
        ),
        (
            "import --id 7 --images i --masks m --unlabeled u --modality T1,T2 --labels a,b --name N",
            "preprocessing.importer.import_folders",
            {
                "images": Path("i"),
                "masks": Path("m"),
                "dataset_id": 7,
                "unlabeled": Path("u"),
                "name": "N",
                "modality": ["T1", "T2"],
                "labels": ["a", "b"],
            },
        ),
        (
            "add 7 --masks m --unchanged",
            "preprocessing.adding.add_labels",
            {"id_or_name": "7", "masks": Path("m"), "unchanged": True},
        ),
        (
            "compare a b -o o --reference r --images i --groups g --dataset-json j --tolerance 3",
            "benchmark.compare.compare",
            {
                "sources": [Path("a"), Path("b")],
                "out": Path("o"),
                "reference": Path("r"),
                "images": Path("i"),
                "groups": Path("g"),
                "dataset_json": Path("j"),
                "tolerance": 3,
            },
        ),
        ("check 7", "preprocessing.checks.check_dataset", {"id_or_name": "7"}),
        (
            "configure 7 n epochs=2 --from 2d --preset paper -p P",
            "preprocessing.configure.configure",
            {
                "id_or_name": "7",
                "name": "n",
                "values": {"epochs": 2},
                "base": "2d",
                "presets": ["paper"],
                "plans_name": "P",
            },
        ),
        (
            "prepare 7 2d -tr T -p P",
            "trainers.prepare.prepare",
            {"id_or_name": "7", "configuration": "2d", "trainer": "T", "plans_name": "P"},
        ),
        (
            "predict -m m -i i -o o -f 1 -f 3 --checkpoint c --device d --no-mirror --probabilities "
            "--memory-mb 9 --overwrite --overlays --no-postprocess --float32",
            "inference.predict.predict",
            {
                "model": Path("m"),
                "folds": ["1", "3"],
                "source": Path("i"),
                "output": Path("o"),
                "checkpoint": "c",
                "device": "d",
                "mirror": False,
                "probabilities": True,
                "memory_mb": 9,
                "overwrite": True,
                "overlays": True,
                "postprocess": False,
                "half": False,
            },
        ),
        (
            "rank -m m -i i -f 1 -f 3 --device d",
            "inference.rank.rank",
            {"model": Path("m"), "folds": ["1", "3"], "source": Path("i"), "device": "d"},
        ),
        (
            "export -m m -o o -f 1 -f 3 --checkpoint c --onnx",
            "inference.export.export",
            {"model": Path("m"), "folds": ["1", "3"], "output": Path("o"), "checkpoint": "c", "onnx": True},
        ),
        (
            "distill 7 -m m --id 8 --device d",
            "benchmark.distill.distill",
            {"model": Path("m"), "id_or_name": "7", "new_id": 8, "device": "d"},
        ),
        (
            "evaluate r p --dataset-json j --tolerance 3 --medpy-voxels",
            "evaluation.folders.evaluate",
            {
                "references": Path("r"),
                "predictions": Path("p"),
                "dataset_json": Path("j"),
                "tolerance": 3,
                "convention": "medpy-voxels",
            },
        ),
        ("demo f", "benchmark.demo.demo", {"folder": Path("f")}),
        (
            "benchmark b.toml epochs=2 -o o --methods bcp,wtbcp --labels 3,6 --seeds 0 --from 2d "
            "--preset paper --split s --groups g --unlabeled u "
            "--baseline bcp --device d --parallel 2 --slurm time=1:00:00",
            "benchmark.grid.load_grid",
            {
                "path": Path("b.toml"),
                "flags": {
                    "methods": ["bcp", "wtbcp"],
                    "labels": [3, 6],
                    "seeds": 0,
                    "out": Path("o"),
                    "configuration": "2d",
                    "presets": ["paper"],
                    "split": Path("s"),
                    "groups": Path("g"),
                    "unlabeled": Path("u"),
                    "baseline": "bcp",
                    "device": "d",
                    "parallel": 2,
                    "options": {"epochs": 2},
                    "slurm": {"time": "1:00:00"},
                },
            },
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_arguments_reach_the_function(monkeypatch, command, function_name, expected):
    signature = inspect.signature(pkgutil.resolve_name(f"nnunet_wtext.{function_name}"))
    arguments = {}

    def record_arguments(*args, **kwargs):
        arguments.update(signature.bind(*args, **kwargs).arguments)
        raise FunctionCalled

    monkeypatch.setattr(f"nnunet_wtext.{function_name}", record_arguments)
    with pytest.raises(FunctionCalled):
        run_wtext(*command.split())
    assert {name: arguments[name] for name in expected} == expected
