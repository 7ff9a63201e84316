import ast
import re
import runpy

from tests.support.commands import ROOT


def test_the_options_page_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "options.py"))
    assert (ROOT / "docs" / "options.md").read_text() == capsys.readouterr().out


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    prose = {page: re.sub(r"`[^`\n]+`", "code", page.read_text()) for page in pages}
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", prose[page])]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_architecture_page_names_every_module_and_no_other():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = {name.rpartition("/")[2] for name in re.findall(r"`([\w/]+\.py)`", page)}
    modules = {path.name for path in (ROOT / "ner_trainer").rglob("*.py")} - {"__init__.py", "__main__.py"}
    assert modules - named == set()
    assert [name for name in named - modules if not any(ROOT.glob(f"[a-z]*/**/{name}"))] == []


def test_the_benchmarks_import_only_what_the_package_has():
    """CI runs none of them, so a rename would otherwise break them unnoticed."""
    nodes = (node for path in ROOT.glob("benchmarks/*.py") for node in ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("ner_trainer")]
    assert imports
    for node in imports:
        exec(ast.unparse(node), {})
