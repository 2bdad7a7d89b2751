import re

import pytest

from tests.helpers import run_wtext


def test_dry_run_times_steps_and_writes_nothing(task):
    output_directory = task.parent / "out"
    arguments = ["--methods", "wtbcp,stock@3x,stock@2h", "--labels", "2,4", "--seeds", 1, "--preset", "cpu-small"]
    result = run_wtext("benchmark", task, "-o", output_directory, *arguments, "--dry-run")
    assert "6 of 6 jobs" in result.output
    step_seconds = float(re.search(r"wtbcp: (\S+) s a step", result.output)[1])
    assert 0 < step_seconds < 5
    total_hours = float(re.search(r"Cost: 6 trainings, about (\S+) h", result.output)[1])
    assert total_hours == pytest.approx(2 * (2 + (1 + 3) * 2000 * 1.07 * step_seconds / 3600), rel=0.05)
    assert not output_directory.exists()
