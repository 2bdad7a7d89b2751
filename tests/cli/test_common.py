import pytest

from nnunet_wtext.cli.common import parse_settings


@pytest.mark.parametrize(
    "text, expected",
    [
        ("3", 3),
        ("3e-3", 0.003),
        ("128x112", [128, 112]),
        ("0,1", [0, 1]),
        ("[lf,hf]", ["lf", "hf"]),
        ("false", False),
        ("imagesTs", "imagesTs"),
        ("[]", []),
    ],
)
def test_setting_value_is_parsed(text, expected):
    assert parse_settings([f"key={text}"]) == {"key": expected}
