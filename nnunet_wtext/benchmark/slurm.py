"""Convert a benchmark's `slurm` settings to submitit parameters, with defaults that suit most clusters."""

import math
import re

from nnunet_wtext.benchmark.grid import Grid
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils.files import Json

DEFAULT_TIME_LIMIT_MINUTES = 240
_MINUTES_PER_DAY = 24 * 60


def parse_time_limit(limit: int | str) -> int:
    """Return a time limit in any of SLURM's formats as minutes, rounded up. 0 means no limit."""
    text = str(limit).strip()
    if text.lower() in ("infinite", "unlimited"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise WtextError(f"Invalid SLURM time limit time={text}. Expected minutes, HH:MM:SS or D-HH:MM:SS.")
    days, clock = match.groups()
    fields = [int(field) for field in clock.split(":")]
    starts_with_hours = days is not None or len(fields) == 3
    minutes_per_unit = (60, 1, 1 / 60) if starts_with_hours else (1, 1 / 60)
    clock_minutes = sum(field * unit for field, unit in zip(fields, minutes_per_unit, strict=False))
    return math.ceil(_MINUTES_PER_DAY * int(days or 0) + clock_minutes)


def build_slurm_parameters(grid: Grid, num_jobs: int) -> Json:
    """Return the arguments of `SlurmExecutor.update_parameters` for an array of `num_jobs`."""
    overrides: Json = {key.replace("-", "_").lower(): value for key, value in (grid.slurm or {}).items()}

    def has_override(*prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in overrides)

    parameters: Json = {
        "job_name": "wtext",
        "time": DEFAULT_TIME_LIMIT_MINUTES,
        "wckey": None,
        "array_parallelism": grid.parallel or num_jobs,
    }
    if not has_override("mem"):
        parameters["mem"] = "32G"
    if not has_override("cpus_per"):
        parameters["cpus_per_task"] = 8
    if grid.device != "cpu" and not has_override("gres", "gpus"):
        parameters["gres"] = "gpu:1"
    parameters |= overrides
    if num_cpus := parameters.get("cpus_per_task"):  # from SLURM 22.05, srun does not inherit it
        srun_args = parameters.get("srun_args", [])
        if isinstance(srun_args, str):
            srun_args = [srun_args]
        parameters["srun_args"] = [f"--cpus-per-task={num_cpus}", *srun_args]
    parameters["time"] = parse_time_limit(parameters["time"])  # submitit needs minutes to detect a timeout
    return parameters
