"""What no source file of the package may do, since it would depend on more than its arguments."""

import ast

import pytest

from .renaming import PACKAGE, sources

FORBIDDEN = {
    "reads a frame": {
        *("_current_frames", "_getframe", "currentframe", "extract_stack", "getouterframes"),
        *("f_back", "f_code", "f_globals", "f_locals", "inspect.stack", "tb_frame", "walk_stack"),
    },
    "tunes the allocator": {"mallopt"},
    "asks for the module of some code": {"__module__", "getmodule"},
}


def mentions(node):
    match node:
        case ast.Call(ast.Attribute(attr="getLogger")):
            return  # A logger has the name of its module.
        case ast.Attribute(ast.Name(owner), name):
            yield from (name, f"{owner}.{name}")
        case ast.ImportFrom(owner, aliases):
            yield from (f"{owner}.{each.name}" for each in aliases)
        case ast.Attribute(attr=name) | ast.Name(name) | ast.alias(name) | ast.Constant(str(name)):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from mentions(child)


@pytest.mark.parametrize("deed", FORBIDDEN)
def test_no_source_file(deed):
    found = {path: FORBIDDEN[deed] & set(mentions(tree)) for path, tree in sources().items()}
    assert {str(path.relative_to(PACKAGE)): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    ["sys._getframe(1)", "from inspect import stack", "libc.mallopt()", "getattr(x, '__module__')"],
)
def test_a_planted_use_is_found(source):
    assert set(mentions(ast.parse(source))) & set().union(*FORBIDDEN.values())
