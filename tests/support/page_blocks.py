"""Reads the fenced blocks of one of the manual's pages, and applies its diffs to its programs."""

import re

from support.scripts import ROOT


def blocks(page, language):
    """List a page's blocks in one language, in order. `page` is as in "how-to/streams"."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / f"{page}.md").read_text(), re.M | re.S)
    return [text for kind, text in found if kind == language]


def replaced(code, old, new):
    assert code.count(old) == 1, f"{old!r} is not once in:\n{code}"
    return code.replace(old, new)


def patched(code, diff):
    """Apply a diff whose hunks are separated by a line of three dots. Each must match whole lines, in one place."""
    code = "\n" + code
    for hunk in diff.split(" ...\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("\n" + "".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        code = replaced(code, old, new)
    return code[1:]
