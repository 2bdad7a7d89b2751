"""Run jobs through submitit, on this machine or as a SLURM array, and wait for them."""

import getpass
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import submitit
import torch

from nnunet_wtext.benchmark.grid import Grid, Job
from nnunet_wtext.benchmark.job import Runner
from nnunet_wtext.benchmark.slurm import build_slurm_parameters
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import get_thread_count, override_environment

MAX_REQUEUES = 100
LOCAL_TIMEOUT_MINUTES = 365 * 24 * 60
LOCAL_POLL_SECONDS = 0.2
INITIAL_SLURM_POLL_SECONDS = 2.0
MAX_SLURM_POLL_SECONDS = 60.0
SLURM_POLL_BACKOFF = 1.1


def assign_gpus(num_slots: int) -> list[str]:
    """Return CUDA_VISIBLE_DEVICES for each of `num_slots` concurrent jobs: the visible GPUs, in round-robin order."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        gpus = [str(index) for index in range(torch.cuda.device_count())]
    else:
        gpus = [gpu for gpu in visible_devices.replace(" ", "").split(",") if gpu]
    if not gpus:
        return [""] * num_slots
    return [",".join(gpus[slot % len(gpus) :: num_slots]) for slot in range(num_slots)]


def run_locally(grid: Grid, jobs: Sequence[Job]) -> Iterator[Job]:
    """Run `jobs` in subprocesses, `grid.parallel` at a time, and yield each when it finishes or fails."""
    num_slots = grid.parallel or 1
    has_device_index = ":" in (grid.device or "")
    gpus_by_slot = assign_gpus(1) * num_slots if has_device_index else assign_gpus(num_slots)
    variables = {}
    if num_slots > 1:
        variables["OMP_NUM_THREADS"] = str(max(1, get_thread_count() // num_slots))
    pending_jobs = list(jobs)
    running: dict[int, tuple[Job, submitit.Job]] = {}
    try:
        while pending_jobs or running:
            for slot in range(num_slots):
                if pending_jobs and slot not in running:
                    job = pending_jobs.pop(0)
                    with override_environment(**variables):
                        running[slot] = (job, _submit_locally(grid, job, gpus_by_slot[slot]))
            time.sleep(LOCAL_POLL_SECONDS)
            finished_slots = [slot for slot, (_, handle) in running.items() if handle.done()]
            for slot in finished_slots:
                job, _ = running.pop(slot)
                yield job
    finally:
        for _, handle in running.values():
            handle.cancel()


def _submit_locally(grid: Grid, job: Job, visible_devices: str) -> submitit.Job:
    # submitit would hide every GPU, and it can name them only by index.
    python_command = shlex.join(["env", f"CUDA_VISIBLE_DEVICES={visible_devices}", sys.executable])
    executor = submitit.LocalExecutor(grid.out / "logs", python=python_command)
    executor.update_parameters(timeout_min=LOCAL_TIMEOUT_MINUTES)
    return executor.submit(Runner(), grid, job)


def run_on_slurm(grid: Grid, jobs: Sequence[Job]) -> Iterator[Job]:
    """Submit `jobs` as an array, and yield each when it leaves the queue. Jobs still queued are not resubmitted."""
    if not shutil.which("sbatch"):
        raise WtextError("sbatch is not on the PATH. Run this on the cluster, or remove the `slurm` setting.")
    if any(character in str(grid.out) for character in "%\\\n\r"):
        raise WtextError(
            f"SLURM would reinterpret the path out={str(grid.out)!r}. Choose one without %, \\ or line breaks."
        )
    slurm_ids_path = grid.out / "logs" / "submitted.json"
    slurm_ids: dict[str, str] = files.read_json(slurm_ids_path) if slurm_ids_path.is_file() else {}
    queued_ids = _query_queued_ids()
    if queued_ids is None:
        raise WtextError("squeue failed. Retry when the cluster is available.")
    if new_jobs := [job for job in jobs if slurm_ids.get(job.name) not in queued_ids]:
        slurm_ids |= _submit_array(grid, new_jobs)
        files.write_json(slurm_ids_path, slurm_ids)

    pending_jobs = list(jobs)
    poll_seconds = INITIAL_SLURM_POLL_SECONDS
    while pending_jobs:
        poll_seconds = min(MAX_SLURM_POLL_SECONDS, poll_seconds * SLURM_POLL_BACKOFF)
        time.sleep(poll_seconds)
        queued_ids = _query_queued_ids()
        if queued_ids is not None:
            yield from [job for job in pending_jobs if slurm_ids[job.name] not in queued_ids]
            pending_jobs = [job for job in pending_jobs if slurm_ids[job.name] in queued_ids]


def _submit_array(grid: Grid, jobs: Sequence[Job]) -> dict[str, str]:
    """Submit `jobs`, and return their SLURM IDs by job name."""
    executor = submitit.SlurmExecutor(grid.out / "logs", max_num_timeout=MAX_REQUEUES)
    try:
        executor.update_parameters(**build_slurm_parameters(grid, len(jobs)))
        handles = executor.map_array(Runner(), [grid] * len(jobs), jobs)
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise WtextError(f"The jobs were not submitted. Fix the `slurm` settings: {error}") from error
    return {job.name: handle.job_id for job, handle in zip(jobs, handles, strict=True)}


def _query_queued_ids() -> set[str] | None:
    """Return the SLURM IDs of the user's queued and running jobs, or None if squeue fails."""
    # submitit queries sacct, which many clusters do not offer.
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        return None
    return set(process.stdout.split())
