import json
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from nnunet_wtext import __version__
from nnunet_wtext.benchmark.grid import Grid
from nnunet_wtext.cli.main import app
from nnunet_wtext.plans.options import Options
from tests.helpers import run_wtext

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def format_settings_table(model):
    rows = ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        formatted_default = ""
        if default not in (None, (), {}):
            formatted_default = f"`{json.dumps(round(default, 3) if isinstance(default, float) else default)}`"
        rows.append(f"| `{name}` | {formatted_default} | {' '.join(field.description.split())} |")
    return "\n".join(rows)


@pytest.mark.parametrize("model, page", [(Options, "options.md"), (Grid, "benchmark.md")])
def test_the_tables_of_settings_are_current(model, page):
    expected = format_settings_table(model)
    assert expected in (ROOT / "docs" / page).read_text(), f"Put this table in {page}:\n{expected}"


def test_every_wtext_command_in_the_docs_parses():
    lines = [line for page in PAGES for line in page.read_text().splitlines() if line.startswith("wtext ")]
    lines = [line.replace("$OPTIONS", "") for line in lines]
    assert len(lines) > 10
    for line in lines:
        _, name, *arguments = shlex.split(line)
        assert get_command(app).commands[name].make_context(name, arguments).params


def test_links_point_to_existing_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_version_matches_in_the_cli_and_the_citation():
    assert run_wtext("--version").output == f"nnunet_wtext {__version__}\n"
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
