from functools import partial

from nnunet_wtext.reporting.report_data import ReportData
from nnunet_wtext.reporting.tables import format_paper_table
from tests.reporting import test_methods_text
from tests.reporting.test_summary import make_scores, make_summary


def test_methods_text_describes_the_teacher_stage_of_self_training(monkeypatch):
    assert "two stages" not in test_methods_text.describe_report()
    monkeypatch.setattr(test_methods_text, "ReportData", partial(ReportData, self_training_methods={"bcp"}))
    text = test_methods_text.describe_report()
    assert "bcp was the second of two stages" in text


def test_paper_table_shows_the_budget_description():
    scores = make_scores(("supervised", "bcp"), (1,))
    table = format_paper_table(make_summary(scores), scores, 70, {3: "1 patient, 5%"})
    assert table[1][0] == "3 (1 patient, 5%)"
