import pytest

from nnunet_wtext.benchmark.grid import list_jobs, load_grid
from nnunet_wtext.datasets.split_file import PAPER_SPLITS
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils import files
from tests.benchmark.helpers import FAST_OPTIONS, make_grid


def test_toml_with_bom_crlf_and_capitalized_key_loads(task):
    text = f'Task = "{task.name}"\r\nout = "out"\r\nlabels = 2\r\nseeds = [1]\r\n\r\n[options]\r\nepochs = 1\r\n'
    path = task.parent / "benchmark.toml"
    path.write_bytes(text.encode("utf-8-sig"))
    assert load_grid(path, {"options": FAST_OPTIONS}) == make_grid(task)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"methods": "wtbpc"}, "Did you mean 'wtbcp'"),
        ({"methods": "nnUNetTrainerMissing"}, "nnUNet_extTrainer"),
        ({"methods": "stock@4"}, "must be a time"),
        ({"methods": "wtbcp@4x"}, "only a stock trainer"),
        ({"methods": "stock@4x"}, "needs a time to multiply"),
        ({"methods": "nnUNetTrainerCPS", "labels": "100%"}, "needs unlabeled scans"),
        ({"labels": "110%"}, "percentage up to 100%"),
        ({"split": "la-papers"}, "one of acdc-paper, brats-paper, la-paper"),
        ({"label": 3}, "Did you mean 'labels'"),
        ({"labels": 7}, "needs unlabeled scans"),
        ({"options": {"unlabeled": "imagesTs"}}, "Remove them"),
        ({"slurm": {"comment": "x\necho y"}}, "slurm.comment"),
    ],
)
def test_invalid_grid_raises(task, flags, message):
    with pytest.raises(WtextError, match=message):
        list_jobs(make_grid(task, **flags), patient_ids="abcdefg")


def test_toml_names_a_paper_split_and_percentages(tmp_path):
    path = tmp_path / "benchmark.toml"
    path.write_text(
        'task = "LA"\nout = "out"\nsplit = "la-paper"\nlabels = ["5%", "10%", 8]\nmethods = "cps"\nseeds = 1'
    )
    grid = load_grid(path)
    assert grid.split == PAPER_SPLITS["la-paper"]
    assert [job.labels for job in list_jobs(grid, patient_ids=list(map(str, range(80))))] == [4, 8]


def test_benchmark_of_format_2_keeps_its_values(tmp_path):
    grid = make_grid(tmp_path / "task", presets="cpu-small")
    assert grid.get_settings().patch_voxels
    assert grid.get_settings().match_orientation
    files.write_json(grid.out / "benchmark.json", {"defaults": 2})
    assert grid.get_settings().patch_voxels is None
    assert not grid.get_settings().match_orientation
