import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import nnunet_wtext
from nnunet_wtext.benchmark.phantoms import generate_phantom, write_phantom_task
from tests.helpers import run_command, save_nifti

PAGE = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
FUNCTIONS = sorted(set(nnunet_wtext.__all__) - {"WtextError", "__version__", "load"})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_has_an_example_and_is_defined_in_its_documented_module(name):
    function = getattr(nnunet_wtext, name)
    (row,) = [line for line in PAGE.splitlines() if line.startswith("|") and f"`{name}`" in line.split("|")[1]]
    assert f"`{function.__module__.removeprefix('nnunet_wtext.')}`" in row
    assert getattr(import_module(function.__module__), name) is function
    assert f"wtext.{name}(" in PAGE


def test_importing_the_package_imports_no_numerical_library():
    code = "import sys, nnunet_wtext; print({'numpy', 'torch', 'pandas'} & sys.modules.keys())"
    assert run_command("python", "-c", code).stdout.strip() == "set()"


def test_examples_run_in_order(trained, dataset, tmp_path, monkeypatch):
    shutil.copytree(trained("WTBCP"), tmp_path / "model")
    write_phantom_task(tmp_path / "task", num_train=4, num_test=2, size=24)
    save_nifti(tmp_path / "new" / "extra.nii.gz", generate_phantom(np.random.default_rng(99), (24, 24, 24), 24)[0])
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, variables)
    assert variables["scores"].query("label == 1")["dice"].mean() > 0.7
    assert len(list((dataset.raw / "labelsTr").iterdir())) == 4
    for name in ("model.zip", "versus/report.html", "study/report.html", "demo/overlay.png"):
        assert Path(name).stat().st_size > 1000
