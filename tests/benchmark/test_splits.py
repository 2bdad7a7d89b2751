from nnunet_wtext.benchmark.manifest import BenchmarkManifest
from tests.benchmark.helpers import make_grid


def test_drawn_test_set_shares_no_patient_with_training_set(task):
    (task / "split.json").unlink()
    rows = [f"phantom_{index:03d},{index % 4}\n" for index in range(9)]
    (task / "groups.csv").write_text("case,patient\n" + "".join(rows))
    manifest = BenchmarkManifest.from_grid(make_grid(task))
    split = manifest.split
    assert len(split["train"] + split["test"]) == 9
    assert not manifest.patients.select_related_cases(split["train"], split["test"])
