"""Check that the manual's links resolve, its lists are complete, and no code block goes untested."""

import re
from importlib import import_module

import pytest

from support.machine import ROOT
from support.pages import BLOCKS, FENCED, PAGES, block, is_configuration, output_of, page_name

DOCS = ROOT / "docs"
# The architecture page has no code, only diagrams and listings.
CODE = [it for it in BLOCKS if it.page != "architecture" and it.language != "mermaid"]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]


def test_every_block_is_run_or_has_a_reason():
    """A test file covers a block by naming its page and some of its text, in a test or in `NOT_RUN`."""
    files = [*(ROOT / "tests/docs").glob("test_*.py"), ROOT / "tests/hermes/test_walkthrough.py"]
    files.append(ROOT / "tests/snapshots/test_operations.py")  # it has a fleet to run them in
    source = "".join(file.read_text() for file in files)
    names = set(map(page_name, PAGES))
    covered = set()
    for function, page, text in re.findall(r'(\w*)\(\s*"([\w/-]+)",\s+"([^"]+)"', source):
        if page in names:
            find = output_of if function == "output_of" else block
            covered.add((page, find(page, text)))
    assert [it for it in CODE if (it.page, it.text) not in covered and not is_configuration(it)] == []


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_a_page_has_no_hidden_block_and_no_syntax_that_only_the_site_renders(page):
    prose = FENCED.sub("", page.read_text())
    assert re.findall(r"^ *(?:```|~~~|!!! |\?\?\? |=== |::: ).*", prose, re.MULTILINE) == []


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("C*.md")], ids=page_name)
def test_each_link_leads_somewhere(page):
    prose = FENCED.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors_of(linked), f"{target}#{anchor}"


def test_every_page_is_in_the_nav_and_in_the_index():
    pages = {it.relative_to(DOCS).as_posix() for it in DOCS.rglob("*.md")}
    nav = (ROOT / "mkdocs.yml").read_text().partition("\nnav:\n")[2]
    assert set(re.findall(r"\S+\.md", nav)) == pages | {"changelog.md"}
    assert pages - set(re.findall(r"\]\((\S+\.md)\)", (DOCS / "index.md").read_text())) == {"index.md"}


@pytest.mark.parametrize("module", ["hermes_tasks", "hermes_tasks.plugin", "hermes_tasks.backends"])
def test_the_api_page_lists_exactly_the_public_names(module):
    section = (DOCS / "api.md").read_text().partition(f"\n## {module}\n")[2].partition("\n## ")[0]
    first_column = "".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_column)) == sorted(import_module(module).__all__)
    assert f"<!-- docstrings: {module} -->" in section
