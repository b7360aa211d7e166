"""Refuse the dense forms that ruff has no rule for. Usage: plain_code.py FOLDER_OR_FILE..."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def faults(node: ast.AST) -> Iterator[str]:
    """What is too dense in one node of a syntax tree."""
    if isinstance(node, ast.For | ast.comprehension) and _holds(node.iter, ast.IfExp):
        yield "a loop over a conditional expression. Test first, or name what the loop goes over"
    if isinstance(node, ast.Assign) and _assigns_several(node):
        yield "several assignments in one tuple. Write one a line"
    if isinstance(node, ast.IfExp) and any(_holds(part, ast.IfExp) for part in (node.test, node.body, node.orelse)):
        yield "a conditional expression inside another. Use if statements"
    if isinstance(node, ast.AugAssign) and isinstance(node.value, ast.IfExp):
        yield "an update by a conditional expression. Use an if statement"
    if isinstance(node, _COMPREHENSIONS) and len(node.generators) > 2:
        yield "a comprehension with over two loops. Use for statements"


def _holds(node: ast.AST, kind: type) -> bool:
    return any(isinstance(inner, kind) for inner in ast.walk(node))


def _assigns_several(node: ast.Assign) -> bool:
    """Whether it is `a, b = x, y`. A swap is one thing."""
    target = node.targets[0]
    if not isinstance(target, ast.Tuple) or not isinstance(node.value, ast.Tuple):
        return False
    return set(map(ast.unparse, target.elts)) != set(map(ast.unparse, node.value.elts))


def findings(path: Path) -> Iterator[str]:
    """Each fault of a file, after its place."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for fault in faults(node):
            line = node.iter.lineno if isinstance(node, ast.comprehension) else node.lineno
            yield f"{path}:{line}: {fault}"


def main() -> None:
    found = []
    for given in map(Path, sys.argv[1:]):
        paths = sorted(given.rglob("*.py")) if given.is_dir() else [given]
        found += [finding for path in paths for finding in findings(path)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
