"""The manual's links lead somewhere, and its site has every page."""

import re
import runpy

import pytest

from instep._utils import VERSION
from support.manual import PAGES, anchor
from support.scripts import ROOT

stage = runpy.run_path(str(ROOT / "tools/stage_docs.py"))["stage"]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_in(page):
    """List the anchors of a page's headings, and of the objects that mkdocstrings puts there."""
    prose = prose_of(page)
    return [*map(anchor, re.findall(r"^#+ (.+)", prose, re.M)), *re.findall(r"^::: (\S+)", prose, re.M)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("`[^`\n]*`", "", prose_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not fragment or fragment in anchors_in(target), f"{path}#{fragment}"


def test_the_navigation_and_the_first_page_list_every_page():
    pages = {str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md")}
    in_navigation = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.M)
    assert set(in_navigation) == pages | {"examples/index.md", "changelog.md"}
    assert set(re.findall(r"\]\(([^)#]+)\)", (ROOT / "docs/index.md").read_text())) >= pages - {"index.md"}


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == VERSION


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "docs/how-to").mkdir(parents=True)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/gan.py").write_text('"""Trains a GAN."""\n')
    (tmp_path / "CHANGELOG.md").write_text("[a](docs/how-to/gan.md#steps)")
    return tmp_path


def test_the_site_gets_the_examples_and_the_changelog_with_links_that_lead_there(repository):
    unchanged = " [c](#steps) [d](https://pytorch.org) `layers[0](x)`\n```python\nlayers[1](x)\n```\n"
    (repository / "docs/how-to/gan.md").write_text("[a](../../examples/gan.py) [b](../../CHANGELOG.md#new)" + unchanged)
    stage(repository, site := repository / "site")
    assert (site / "how-to/gan.md").read_text() == "[a](../examples/gan.md) [b](../changelog.md#new)" + unchanged
    assert (site / "changelog.md").read_text() == "[a](how-to/gan.md#steps)"
    assert '```python\n"""Trains a GAN."""\n```' in (site / "examples/gan.md").read_text()
    assert "| [gan.py](gan.md) | Trains a GAN. |" in (site / "examples/index.md").read_text()


def test_a_link_to_a_file_that_the_site_lacks_stops_the_build(repository):
    (repository / "docs/how-to/gan.md").write_text("[a](../../Makefile)")
    with pytest.raises(SystemExit, match=r"gan\.md links to \.\./\.\./Makefile"):
        stage(repository, repository / "site")
