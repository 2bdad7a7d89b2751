import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd

from nnunet_wtext.benchmark.phantoms import write_phantom_task
from tests.helpers import run_command

SHORT = 'FOLDS=0 OPTIONS="$OPTIONS epochs=1 steps_per_epoch=40 mirror_axes=0 seed=1"'


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")
    settings, *blocks = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    task = write_phantom_task(tmp_path / "task", num_train=9, num_test=0, size=20)
    (task / "imagesTr").rename(tmp_path / "scans")
    (tmp_path / "labels").mkdir()
    for mask in sorted((task / "labelsTr").iterdir())[:5]:
        shutil.copy(mask, tmp_path / "labels" / mask.name.replace(".nii", "_seg.nii"))
    monkeypatch.chdir(tmp_path)
    correct = "for draft in drafts/*.nii.gz; do cp task/labelsTr/${draft#*/} $draft; done"
    script = "\n".join(["set -eu", settings, SHORT, *blocks]).replace("wtext add", f"{correct}\nwtext add")
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    printed = run_command(shutil.which("bash"), "-c", script, PATH=path, nnUNet_n_proc_DA="1").stdout
    assert "With 5 labelled cases, the result is inconclusive: WTBCP is" in printed
    assert "There are now 8 labelled cases in 5 folds.\nNext:\nwtext configure 101 round2 --from first" in printed
    assert "nnUNetv2_train 101 round2 0 -tr nnUNetTrainerWTBCP -device cpu -pretrained_weights" in printed
    assert len(pd.read_csv("masks/summary.csv")) == 9 and len(pd.read_csv("ranking.csv")) == 4
    assert all(Path(name).stat().st_size > 1000 for name in ("versus/report.html", "masks/overlays.pdf", "model.zip"))
