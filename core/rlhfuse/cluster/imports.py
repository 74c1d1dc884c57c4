"""The modules beside a reward file that it imports, found without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from rlhfuse.errors import UserError


def with_imports(source: Path) -> set[Path]:
    """modulefinder would do, but it fails on a package with no __init__.py."""
    found, unread = {source}, [source]
    while unread:
        files = {file for file in _candidates(unread.pop(), source.parent) if file.is_file()}
        unread += files - found
        found |= files
    return found


def _candidates(file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _along(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(root).parts):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _along(start, f"{node.module or ''}.{alias.name}")


def _along(place: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        place /= part
        yield from (place.with_name(f"{part}.py"), place / "__init__.py")
