import pandas as pd
import pytest

from nnunet_wtext.reporting.figures import plot_label_efficiency


@pytest.mark.parametrize("budgets", [[1], [6], [3, 170]])
def test_label_efficiency_axis_has_margins_around_all_budgets(budgets):
    summary = pd.DataFrame({"labels": budgets, "method": "wtbcp", "dice": 0.8, "dice_seed_sd": 0.01})
    low, high = plot_label_efficiency(summary).axes[0].get_xlim()
    assert 0 < low < 0.9 * budgets[0]
    assert high > 1.1 * budgets[-1]
