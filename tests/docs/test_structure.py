"""Check that the manual's links resolve and that no code block goes untested."""

import re

import pytest

from support.machine import ROOT
from support.pages import BLOCKS, FENCED, PAGES, block, is_configuration, page_name

PAGES_NOT_RUN = {
    "architecture": "Its blocks are diagrams.",
    "deploying": "They change the machine or need a cluster. tests/deploy checks their files.",
    "hermes": "tests/hermes/test_walkthrough.py runs them.",
}


def test_every_block_is_run_or_has_a_reason():
    """A test file covers a block by naming its page and some of its text, in a test or in `NOT_RUN`."""
    source = "".join(file.read_text() for file in (ROOT / "tests/docs").glob("test_*.py"))
    names = set(map(page_name, PAGES))
    mentions = re.findall(r'\(\s*"([\w/-]+)",\s+"([^"]+)"', source)
    covered = {block(page, text) for page, text in mentions if page in names}
    code = [it for it in BLOCKS if it.page not in PAGES_NOT_RUN and it.language != "mermaid"]
    assert [it for it in code if it.text not in covered and not is_configuration(it)] == []


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", linked.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
