import ast
import re
import runpy

from tests.support.commands import ROOT

MANUAL = sorted((ROOT / "docs").rglob("*.md"))


def test_the_generated_pages_are_current():
    for name, page in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == page()


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 28_000


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    linked, broken = set(), []
    for page in [*ROOT.glob("*.md"), *MANUAL]:
        prose = re.sub(r"`[^`\n]+`", "code", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            linked |= {target} if page.name == "README.md" else set()
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert {page.resolve() for page in MANUAL} <= linked


def test_the_architecture_page_names_every_part_of_the_package_and_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    parts = {
        path.name for path in (ROOT / "ner_trainer").glob("[a-z]*") if path.suffix or (path / "__init__.py").exists()
    }
    assert {part for part in parts - {"py.typed"} if not re.search(rf"`{part}/?`", page)} == set()
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in named if not (ROOT / name).exists() and not any(ROOT.glob(f"[a-z]*/**/{name}"))] == []


def test_the_benchmarks_import_only_what_the_package_has():
    """CI runs none of them, so a rename would otherwise break them unnoticed."""
    nodes = (node for path in ROOT.glob("benchmarks/*.py") for node in ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("ner_trainer")]
    assert imports
    for node in imports:
        exec(ast.unparse(node), {})
