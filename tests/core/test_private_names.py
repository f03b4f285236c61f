"""No module uses a private name of another, except that a subclass may use its base's."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
OF_OTHER_LIBRARIES = {"_fields", "_replace", "_timeout"}
"""A NamedTuple's, and that of torch's options. We happen to have such names too."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Those that the module defines or inherits, and those that it takes from elsewhere."""
    own, reached = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                own.add(name)
            case ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super")), name):
                own.add(name)
            case ast.Attribute(_, name):
                reached.add(name)
            case ast.ImportFrom(module, names) if module.startswith("rdmacm_"):
                reached.update(alias.name for alias in names if alias.name != "_native")
    return set(filter(is_private, own)), reached - own


def trespasses(sources):
    names = {path: private_names(source) for path, source in sources.items()}
    ours = set().union(*(own for own, _ in names.values())) - OF_OTHER_LIBRARIES
    return [f"{path}: {name}" for path, (_, reached) in names.items() for name in reached & ours]


def test_a_trespass_is_found():
    owner = "class A:\n    def f(self, other):\n        self._x = other._x"
    assert trespasses({"a": owner, "b": "def g(a): return a._x"}) == ["b: _x"]


def test_there_is_none():
    paths = [*ROOT.glob("rdmacm_core/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    assert trespasses({path.relative_to(ROOT): path.read_text() for path in paths}) == []
