"""Copies the manual to the folder from which the site is built.

The pages link to the examples and the changelog by their paths in the repository, so that they work as plain Markdown.
A site has only one folder. So this makes pages of those files too, and points the links at them.
"""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<path>[^)#:\s]+)(?=[#)])", re.M | re.S)


def places_in_the_site(root: Path) -> dict[Path, Path]:
    """Map each file that the site shows to its path there."""
    docs = root / "docs"
    places = {path: path.relative_to(docs) for path in docs.rglob("*") if path.is_file()}
    places |= {path: Path("examples", f"{path.stem}.md") for path in sorted((root / "examples").glob("*.py"))}
    return places | {root / "CHANGELOG.md": Path("changelog.md")}


def with_links_moved(page: Path, places: dict[Path, Path]) -> str:
    """Return the page's text, with its links pointing into the site. Exit if one leads to a file that is not there."""

    def move(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = Path(os.path.normpath(page.parent / match["path"]))
        if target not in places:
            sys.exit(f"{page} links to {match['path']}, which is not in docs/ or examples/, and is not the changelog.")
        return os.path.relpath(places[target], places[page].parent)

    return _CODE_OR_LINK.sub(move, page.read_text())


def list_of_examples(scripts: list[Path]) -> str:
    summaries = {script: (ast.get_docstring(ast.parse(script.read_text())) or "").split("\n")[0] for script in scripts}
    rows = "".join(f"| [{script.name}]({script.stem}.md) | {summary} |\n" for script, summary in summaries.items())
    install = 'These are in the repository\'s `examples` folder. `pip install ".[examples]"` brings what they need.'
    return f"# Examples\n\n{install}\n\n| Script | What it does |\n| --- | --- |\n{rows}"


def stage(root: Path, folder: Path) -> None:
    places = places_in_the_site(root)
    shutil.rmtree(folder, ignore_errors=True)
    for source, place in places.items():
        target = folder / place
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".md":
            target.write_text(with_links_moved(source, places))
        elif source.suffix == ".py":
            target.write_text(f"# examples/{source.name}\n\n```python\n{source.read_text()}```\n")
        else:
            shutil.copyfile(source, target)
    (folder / "examples/index.md").write_text(list_of_examples([path for path in places if path.suffix == ".py"]))


if __name__ == "__main__":
    stage(ROOT, ROOT / "site/pages")
