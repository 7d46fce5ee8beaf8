"""The manual's examples run, and its tables are the results files'."""

import re
from pathlib import Path

import pytest

from tests.helpers import python

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def examples(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples_run(name, tmp_path, request):
    if any("backbones.load" in example for example in examples(name)):
        request.getfixturevalue("hub")
    python("-c", "\n".join(examples(name)), cwd=tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize(("name", "function"), [("results", "report"), ("api", "api")])
def test_the_generated_pages_are_current(name, function):
    program = f"import report; print(report.{function}(), end='')"
    page = python("-X", "utf8", "-c", program, cwd=ROOT / "scripts", encoding="utf-8")
    assert page.stdout == PAGES[f"docs/{name}.md"].read_text(encoding="utf-8"), "run scripts/report.py"


def test_the_quickstart_learns_and_plots(tmp_path):
    printed = python(ROOT / "scripts" / "sinusoid.py", "--steps=2000", cwd=tmp_path).stdout
    assert float(re.search(r"mse ([\d.]+)", printed)[1]) < 2  # a constant scores about 4
    assert (tmp_path / "sinusoid.png").stat().st_size > 10_000
