"""Whole benchmarks, from a task to the report."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nnunet_wtext.benchmark.grid import Job
from nnunet_wtext.benchmark.run import run_benchmark
from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils import files
from tests.benchmark.helpers import FAST_OPTIONS, make_grid, patch_local_executor
from tests.benchmark.paper_data import write_hdf5_case, write_paper_data
from tests.helpers import FINAL_FILE, make_unet_architecture, rewrite_nifti, run_wtext

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
FAST_ARGUMENTS = [*(f"{key}={value}" for key, value in FAST_OPTIONS.items()), "--seeds", 1, "--device", "cpu"]
MARKUP_LABEL = "=<b>50% & $a_1$|\\"
"""A label name with the special characters of spreadsheets, HTML, Markdown and LaTeX."""


def get_checkpoint_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob(FINAL_FILE)}


def assert_markup_label_is_escaped(directory):
    page = (directory / "report.html").read_text()
    assert "=&lt;b&gt;50% &amp;" in page
    assert "<b>" not in page
    assert "'" + MARKUP_LABEL in set(pd.read_csv(directory / "scores.csv")["label"])
    assert r"=\<b\>50% \& \$a\_1\$\|\\" in (directory / "tables.md").read_text()
    assert r"50\% \& \$a\_1\$\textbar{}\textbackslash{}" in (directory / "tables.tex").read_text()


def install_documented_fixmatch(directory, monkeypatch):
    page = (DOCS_DIRECTORY / "new-method.md").read_text()
    files.write_text(directory / "fixmatch.py", page.split("```python\n")[1].split("```")[0])
    monkeypatch.setenv("nnUNet_extTrainer", str(directory))


def test_benchmark_reports_failures_resumes_and_rejects_changes(task, monkeypatch):
    dataset_json = files.read_json(task / "dataset.json")
    dataset_json["labels"]["2"] = MARKUP_LABEL
    files.write_json(task / "dataset.json", dataset_json)
    grid = make_grid(task, methods=["supervised", "wtbcp"], device="cpu")
    patch_local_executor(monkeypatch)

    # A job that fails after training is reported, and the other job finishes.
    blocking_file = Job("wtbcp", labels=2, seed=1).get_directory(grid) / "predictions"
    files.write_text(blocking_file, "a file where a directory belongs")
    result = run_benchmark(grid)
    assert list(result.failures) == ["wtbcp-labels2-seed1"]
    assert "wtbcp-labels2-seed1 failed" in result.report.read_text()
    checkpoint_mtimes = get_checkpoint_mtimes(grid.out)
    assert len(checkpoint_mtimes) == 2
    assert len(list(grid.get_data_directory(2).glob("nnUNet_raw/*/labelsTr/*"))) == 2
    blocking_file.unlink()

    # A second run adds methods, and repeats no training.
    methods = ["supervised", "stock", "half-resolution", "wtbcp", "self-training", "all-labels"]
    assert not run_benchmark(make_grid(task, methods=methods, device="cpu")).failures
    assert checkpoint_mtimes.items() <= get_checkpoint_mtimes(grid.out).items()
    summary = pd.read_csv(grid.out / "summary.csv").set_index("method")
    assert list(summary.index) == methods
    assert summary["steps"].to_dict() == dict.fromkeys(methods, 2) | {"self-training": 4}
    assert summary["labels"]["all-labels"] == 7
    assert "stock is nnUNetTrainer for the same steps" in result.report.read_text()
    assert "http" not in result.report.read_text().split("<body>")[0]
    assert_markup_label_is_escaped(grid.out)

    # A new label budget and a user's trainer are accepted, here in a subprocess.
    monkeypatch.undo()
    install_documented_fixmatch(task.parent / "methods", monkeypatch)
    assert not run_benchmark(make_grid(task, methods="nnUNetTrainerFixMatch", labels=3, device="cpu")).failures
    summary = pd.read_csv(grid.out / "summary.csv").set_index("method")
    assert summary["steps"][["stock", "wtbcp", "nnUNetTrainerFixMatch"]].tolist() == [2, 2, 2]

    # Changed options, masks or images are refused.
    with pytest.raises(WtextError, match=r"`options` differs .* saved .*'epochs': 1.* got .*'epochs': 2"):
        run_benchmark(make_grid(task, options=FAST_OPTIONS | {"epochs": 2}))
    for subdirectory, case_name in (("labelsTr", "phantom_008"), ("imagesTr", "phantom_004")):
        path = task / subdirectory / f"{case_name}.nii.gz"
        rewrite_nifti(path, np.flip)
        with pytest.raises(WtextError, match=f"other images or masks under the names {case_name}"):
            run_benchmark(grid)
        rewrite_nifti(path, np.flip)


def test_small_dataset_is_cross_validated_with_custom_plans(dataset, tmp_path, monkeypatch):
    patch_local_executor(monkeypatch)
    plans = files.read_json(dataset.get_plans_file("nnUNetPlans")) | {"plans_name": "Custom"}
    plans["configurations"]["3d_fullres"]["architecture"] = make_unet_architecture(residual=True)
    files.write_json(dataset.preprocessed / "Custom.json", plans)
    output_directory = tmp_path / "cv"

    result = run_wtext("benchmark", 1, "-p", "Custom", "-o", output_directory, *FAST_ARGUMENTS)

    assert result.exit_code == 0, result.output
    assert "cross-validated in 3 folds" in result.output
    case_names = [case.name for case in dataset.list_labeled_cases()]
    scores = pd.read_csv(output_directory / "scores.csv")
    cases_by_method = scores.groupby("method")["case"].unique().map(sorted).to_dict()
    assert cases_by_method == {"supervised": case_names, "wtbcp": case_names}
    assert "residual encoder" in (output_directory / "methods.txt").read_text()
    for index, fold in enumerate(files.read_json(dataset.raw / "splits_final.json")):
        (checkpoint_path,) = output_directory.glob(f"**/*WTBCP*/fold_{index}/{FINAL_FILE}")
        training_cases, _ = get_training_state(load_checkpoint(checkpoint_path))["split"]
        assert training_cases == sorted(set(case_names) - set(fold["val"]))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sbatch"), reason="no SLURM")
def test_benchmark_runs_on_slurm(task):
    slurm = {"cpus_per_task": 1, "time": 10, "comment": "a; $(b) 'c'"}
    grid = make_grid(task, methods=["supervised", "wtbcp"], device="cpu", slurm=slurm)
    assert not run_benchmark(grid).failures
    assert len(pd.read_csv(grid.out / "summary.csv")) == 2


def read_documented_arguments(task_name):
    page = (DOCS_DIRECTORY / "benchmark.md").read_text()
    return next(line for line in page.splitlines() if line.startswith(f"wtext benchmark {task_name} ")).split()[1:]


@pytest.mark.parametrize(
    "task_name, split_name, expected_budgets",
    [("2018LA", "la-paper", {4, 8}), ("ACDC/training", "acdc-paper", {6, 14}), ("BraTS2019", "brats-paper", {25, 250})],
)
def test_documented_paper_commands_have_the_papers_budgets(
    tmp_path, monkeypatch, task_name, split_name, expected_budgets
):
    monkeypatch.chdir(tmp_path)
    write_paper_data(Path(task_name), split_name)
    manifests = []
    monkeypatch.setattr("nnunet_wtext.benchmark.run.format_cost_estimate", manifests.append)

    result = run_wtext(*read_documented_arguments(task_name), "--dry-run")

    assert result.exit_code == 0, result.output
    assert {job.labels for job in manifests[0].list_jobs()} == expected_budgets


def test_hdf5_files_with_their_lists_give_the_papers_table(tmp_path, monkeypatch):
    patch_local_executor(monkeypatch)
    task = tmp_path / "LA"
    for name in "abcd":
        write_hdf5_case(task / name / "mri_norm2.h5", size=20)
    files.write_text(task / "train.list", "c\na\nb\n")
    files.write_text(task / "test.list", "d\n")
    arguments = ["--spacing", 0.5, "--labels", "70%", "--methods", "wtbcp,patch-free-paper", "--preset", "paper"]

    result = run_wtext("benchmark", task, "-o", tmp_path / "out", *arguments, *FAST_ARGUMENTS)

    assert result.exit_code == 0, result.output
    scores = pd.read_csv(tmp_path / "out" / "scores.csv")
    assert scores[["labels", "case"]].drop_duplicates().to_numpy().tolist() == [[2, "d"]]
    assert scores["asd"].tolist() == pytest.approx((0.5 * scores["asd_voxels"]).tolist(), rel=1e-3)
    assert "Nothing is compared" not in result.output
    assert "| 2 (66.7%) | wtbcp |" in (tmp_path / "out" / "tables.md").read_text()
