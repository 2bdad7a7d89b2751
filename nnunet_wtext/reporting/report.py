"""Write a report: one self-contained HTML page, and its tables, figures and methods text as files for a paper."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from nnunet_wtext.reporting.alignment import align_scores
from nnunet_wtext.reporting.figures import plot_label_efficiency, plot_patient_dice, plot_worst_cases
from nnunet_wtext.reporting.methods_text import build_methods_text
from nnunet_wtext.reporting.report_data import ReportData
from nnunet_wtext.reporting.summary import summarize_per_class, summarize_scores
from nnunet_wtext.reporting.tables import (
    TextTable,
    format_paper_table,
    format_per_class_table,
    format_summary_tables,
    render_latex,
    render_markdown,
)
from nnunet_wtext.reporting.verdicts import format_verdicts
from nnunet_wtext.utils import files
from nnunet_wtext.utils.visualization import render_png

REPORT_FILE = "report.html"
METHODS_FILE = "methods.txt"


class Report(NamedTuple):
    """The path of a report's HTML page, and a sentence for each comparison with the baseline."""

    page: Path
    verdicts: list[str]


def write_report(data: ReportData, output_directory: Path) -> Report:
    """Write the report of `data`. Without any run, write only a page that lists the failures."""
    context: dict[str, Any] = {"verdicts": []}
    if not data.runs.empty:
        scores = data.scores.sort_values("method", key=lambda names: names.map(data.methods.index), kind="stable")
        scores = align_scores(scores.sort_values("labels", kind="stable", ignore_index=True))
        context = _write_result_files(replace(data, scores=scores), output_directory)
    environment = Environment(loader=PackageLoader("nnunet_wtext.reporting", ""), autoescape=True)
    page_path = output_directory / REPORT_FILE
    files.write_text(page_path, environment.get_template(REPORT_FILE).render(context, data=data))
    return Report(page=page_path, verdicts=context["verdicts"])


def _write_result_files(data: ReportData, output_directory: Path) -> dict[str, Any]:
    """Write all files but the page, and return the variables of the page's template."""
    scores = data.scores
    per_class = summarize_per_class(scores)
    summary = summarize_scores(data.runs, scores, methods=data.methods, baseline=data.baseline, ceiling=data.ceiling)
    tables = format_summary_tables(summary, scores)
    tables["The papers' table"] = format_paper_table(
        summary, scores, data.training_case_count, data.budget_descriptions
    )
    tables["Per class"] = format_per_class_table(per_class)
    verdicts = format_verdicts(summary, data.baseline)
    methods_text, references = build_methods_text(data, summary)

    files.write_csv(output_directory / "scores.csv", scores)
    files.write_csv(output_directory / "summary.csv", summary)
    files.write_csv(output_directory / "per_class.csv", per_class)
    introduction = [*verdicts, data.design, *(f"{name} failed." for name in data.failures)]
    _write_tables(tables, introduction, output_directory)
    files.write_text(output_directory / METHODS_FILE, "\n\n".join([methods_text, *references]) + "\n")
    figures = _write_figures(data, summary, output_directory)
    return {
        "verdicts": verdicts,
        "tables": tables,
        "figures": {name: base64.b64encode(render_png(figure)).decode() for name, figure in figures.items()},
        "methods_text": methods_text,
        "references": references,
        "num_cases": scores["case"].nunique(),
        "num_patients": scores["patient"].nunique(),
    }


def _write_tables(tables: Mapping[str, TextTable], introduction: list[str], output_directory: Path) -> None:
    """Write tables.md, which starts with the paragraphs of `introduction`, and tables.tex."""
    markdown_blocks = [f"{files.escape_markdown(paragraph)}\n" for paragraph in introduction]
    markdown_blocks += [f"## {title}\n\n{render_markdown(table)}" for title, table in tables.items()]
    files.write_text(output_directory / "tables.md", "\n".join(markdown_blocks))
    latex_blocks = [f"% {title}\n{render_latex(table)}" for title, table in tables.items()]
    files.write_text(output_directory / "tables.tex", "\n".join(latex_blocks))


def _write_figures(data: ReportData, summary: pd.DataFrame, output_directory: Path) -> dict[str, Figure]:
    """Write each figure as a PDF, and return the figures by file stem."""
    figures = {"patients": plot_patient_dice(data), "worst_cases": plot_worst_cases(data)}
    if summary["labels"].nunique() > 1:
        figures["label_efficiency"] = plot_label_efficiency(summary, data.all_labels_methods)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: journals reject the default, Type 3 fonts
        for name, figure in figures.items():
            with files.write_atomically(output_directory / f"{name}.pdf") as temporary_path:
                figure.savefig(temporary_path, dpi=200)
    return figures
