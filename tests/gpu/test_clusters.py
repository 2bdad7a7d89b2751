"""Benchmarks and training on a GPU cluster, as far as they can be tested without one."""

import errno
import fcntl
import os

import pytest
import torch
from submitit.core.utils import DelayedSubmission

from nnunet_wtext.benchmark import executors
from nnunet_wtext.benchmark.grid import Job, load_grid
from nnunet_wtext.benchmark.slurm import parse_time_limit
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils import files, locks
from tests.helpers import make_trainer, run_command, run_trainer, train_until_step


def make_grid(task, **settings):
    return load_grid(None, {"task": task, "out": task.parent / "out"} | settings)


@pytest.mark.parametrize(
    "visible_devices, parallel, expected",
    [
        ("2,3", 1, ["2,3"]),
        ("GPU-a1, GPU-b2", 2, ["GPU-a1", "GPU-b2"]),
        ("5,7", 3, ["5", "7", "5"]),
        ("", 2, ["", ""]),
        (None, 2, ["0,2", "1"]),
    ],
)
def test_visible_gpus_are_divided_among_parallel_jobs(monkeypatch, visible_devices, parallel, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    if visible_devices is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert executors.assign_gpus(parallel) == expected


def test_local_job_sees_only_its_assigned_gpu(task, monkeypatch):
    def record_visible_devices(grid, job):
        (grid.out / job.method).write_text(os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a1,GPU-b2")
    monkeypatch.setattr(executors, "Runner", lambda: record_visible_devices)
    grid = make_grid(task, parallel=2)
    assert len(list(executors.run_locally(grid, [Job("a", 1, 1), Job("b", 1, 1)]))) == 2
    assert [(grid.out / name).read_text() for name in "ab"] == ["GPU-a1", "GPU-b2"]


def test_slurm_time_formats_parse_to_minutes():
    time_limits = [90, "90", "89:30", "24:00:00", "2-0", "1-2:30", "1-00:00:01", "UNLIMITED"]
    assert list(map(parse_time_limit, time_limits)) == [90, 90, 90, 1440, 2880, 1590, 1441, 0]
    with pytest.raises(WtextError, match="HH:MM:SS"):
        parse_time_limit("4h")


def test_slurm_script_requests_standard_resources(task, tmp_path, monkeypatch):
    mock_programs = {"sbatch": f'cp "$1" {tmp_path}/script; echo "Submitted batch job 7"', "squeue": "", "srun": ""}
    for name, body in mock_programs.items():
        files.write_text(tmp_path / "bin" / name, f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    grid = make_grid(task, slurm={"time": "24:00:00"})
    list(executors.run_on_slurm(grid, [Job("bcp", 1, 1), Job("bcp", 1, 2)]))
    script = (tmp_path / "script").read_text()
    for flag in ("time=1440", "mem=32G", "gres=gpu:1", "cpus-per-task=8"):
        assert f"#SBATCH --{flag}\n" in script
    assert "wckey" not in script
    srun_line = next(line for line in script.splitlines() if line.startswith("srun"))
    assert "--cpus-per-task=8" in srun_line
    submission = DelayedSubmission.load(next(grid.out.glob("logs/*submitted.pkl")))
    assert submission._timeout_min == 1440  # submitit decides from it whether to requeue


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_run_killed_on_another_node_resumes_without_flock(dataset, monkeypatch, error_number):
    def raise_unsupported(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    fold_directory = train_until_step(make_trainer("Supervised"), 1).folder
    lock_path = fold_directory / ".lock"
    lease_path = fold_directory / ".lock.lease"
    with locks.acquire_lock(lock_path):
        stale_lease = lease_path.read_text().replace(os.uname().nodename, "node2")
        with pytest.raises(WtextError, match=r"holds .*\.lock\.lease"), locks.acquire_lock(lock_path, timeout=0):
            pass
    lease_path.write_text(stale_lease)
    assert run_trainer("Supervised", resume=True).step == 4


def test_benchmark_imports_without_resource_module():
    code = "import sys; import torch; sys.modules['resource'] = None; import nnunet_wtext.benchmark.run"
    assert run_command("python", "-W", "error::FutureWarning", "-c", code).returncode == 0
