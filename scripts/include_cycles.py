#!/usr/bin/env python3
"""Finds each header that cannot come first in a file, because a header that it includes needs it in turn.

An include at a header's end, after its declarations, may lead back to that header.
"""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"


@functools.cache
def includes_of(header: str) -> list[list[str]]:
    """The includes before the header's declarations, and the includes after them."""
    before, _, after = (INCLUDE / header).read_text().partition("\nnamespace")
    return [re.findall(r'#include "(etude/[^"]+\.hpp)"', part) for part in (before, after)]


def cycles_from(header: str, seen: set[str], undeclared: frozenset[str]) -> Iterator[str]:
    """Follows the includes as the compiler does under `#pragma once`."""
    seen.add(header)
    before, after = includes_of(header)
    for included in before:
        if included in undeclared:
            yield f"{header} needs {included}"
        elif included not in seen:
            yield from cycles_from(included, seen, undeclared | {header})
    for included in after:
        if included not in seen:
            yield from cycles_from(included, seen, undeclared)


def main() -> None:
    headers = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.hpp"))
    faults = [
        f"if {header} comes first, {cycle} too early: move what those two share into a header of its own"
        for header in headers
        for cycle in cycles_from(header, set(), frozenset())
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
