"""Runs the Python blocks of a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets_of(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets, f"{page} has no Python block"
    return snippets


def run_snippets(page):
    """In order, and in one namespace, which is returned."""
    names = {}
    for snippet in snippets_of(page):
        exec(compile(snippet, page, "exec"), names)
    return names
