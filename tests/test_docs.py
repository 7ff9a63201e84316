import re
import runpy

from tests.support.commands import ROOT


def test_the_options_page_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "options.py"))
    assert (ROOT / "docs" / "options.md").read_text() == capsys.readouterr().out


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
