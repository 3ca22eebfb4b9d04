"""What no source file of the package may do, since it would depend on more than its arguments."""

import ast
import collections
import re

import pytest
from pages import ROOT

from .renaming import PACKAGE, private_names, sources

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


def test_private_names_of_keras_stay_in_one_folder():
    words = {name for name in private_names() if name.startswith("_")}
    outside = {path: tree for path, tree in sources().items() if "_keras" not in path.parts}
    found = {path.name: words & set(mentions(tree)) for path, tree in outside.items()}
    assert {name: used for name, used in found.items() if used} == {}
    assert [path.name for path in outside if "keras.src" in path.read_text()] == []


def test_no_two_classes_share_a_name():
    nodes = (node for tree in sources().values() for node in ast.walk(tree))
    counts = collections.Counter(n.name.lstrip("_") for n in nodes if isinstance(n, ast.ClassDef))
    # Each of these is public in two modules, as `kv.layers.CRF` and `kv.losses.CRF` are.
    assert {name for name in counts if counts[name] > 1} == {"CRF", "Masked"}


def floors():
    """The line of each folder in the manual's table of the layout, from the top."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    lines = re.findall(r"^\| (`.*?`) \|", page[: page.index("### Layers")], re.M)
    return {name: i for i, line in enumerate(lines) for name in re.findall(r"`(\w+)/?`", line)}


def imports_from_above(folder, tree):
    level = floors()
    used = {n.split(".")[1] for n in mentions(tree) if re.fullmatch(r"keras_varlen(\.\w+)+", n)}
    return {name for name in used if level[name] < level[folder]}


def test_a_module_imports_only_from_its_floor_and_those_below():
    folders = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in sources()}
    found = {
        str(path.relative_to(PACKAGE)): imports_from_above(folder, sources()[path])
        for path, folder in folders.items()
        if folder != "__init__"
    }
    assert {path: names for path, names in found.items() if names} == {}
    planted = ast.parse("from keras_varlen._backend import native")
    assert imports_from_above("_keras", planted) == {"_backend"}
