import pytest

from nnunet_wtext.errors import WtextError
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files


@pytest.mark.parametrize(
    "values, expected_message",
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"epochs": 0}, "epochs=0"),
        ({"wavelet": "harr"}, "PyWavelets"),
        ({"patch_size": [17, 16, 16]}, "patch_size=20,16,16"),
        ({"spacing": [1, 1]}, "3 values"),
    ],
)
def test_invalid_option_leaves_the_plans_file_unchanged(dataset, values, expected_message):
    plans_path = dataset.get_plans_file("nnUNetPlans")
    original_content = plans_path.read_bytes()
    with pytest.raises(WtextError, match=expected_message):
        configure(1, "x", values)
    assert plans_path.read_bytes() == original_content


def test_configuration_inherits_from_its_base(dataset):
    configure(1, "a", {"epochs": 3}, presets=["cpu-small"])
    result = configure(1, "b", {"spacing": 2, "seed": 4}, base="a")
    assert result.options.epochs == 3
    assert result.options.base_features == 8
    assert result.options.seed == 4
    assert result.needs_preprocessing
    assert result.configuration["patch_size"] == [12, 12, 12]
    plans = files.read_json(dataset.get_plans_file("nnUNetPlans"))
    assert plans["configurations"]["b"]["inherits_from"] == "a"


def test_cyclic_reserved_and_malformed_configuration_names_are_rejected(dataset):
    configure(1, "a", {"epochs": 3}, presets=["cpu-small"])
    configure(1, "b", {"spacing": 2, "seed": 4}, base="a")
    for name, base in (("a", "b"), ("3d_fullres", "a"), ("a__b", "a")):
        with pytest.raises(WtextError, match="name"):
            configure(1, name, base=base)
