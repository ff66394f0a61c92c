"""The package's shape: which modules import which, the names of its classes, and what it exports."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import import_module

from support import ROOT

import cellsmith

SOURCE = ROOT / "src"
MAY_IMPORT = {
    "core": set(),
    "potentials": {"core"},
    "atoms": {"core", "potentials"},
    "voxels": {"core"},
    "topology": {"core", "voxels"},
    "cli": {"doctor", "core", "potentials", "atoms", "voxels", "topology"},
    "doctor": {"cellsmith", "core", "potentials", "atoms", "voxels", "topology"},
    "__main__": {"cli"},
}


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_bytes()) for path in (SOURCE / "cellsmith").rglob("*.py")}


def imports_of(module):
    """Also those within functions, and those for types only."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                if inner != "cellsmith.__version__":  # which is there before any other module loads
                    found.add(inner if inner in TREES else node.module)
    return found & TREES.keys()


def folder_of(module):
    return module.removeprefix("cellsmith.").partition(".")[0]


def test_no_import_leads_back_to_itself():
    graph = {module: imports_of(module) for module in TREES}
    order = list(TopologicalSorter(graph).static_order())  # its error lists the cycle
    assert order.index("cellsmith.core.errors") < order.index("cellsmith.cli")


def test_imports_keep_their_direction():
    upward = []
    for module in TREES.keys() - {"cellsmith"}:
        allowed = MAY_IMPORT[folder_of(module)] | {folder_of(module)}
        upward += [(module, target) for target in imports_of(module) if folder_of(target) not in allowed]
    assert not upward


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}


def test_all_that_the_manual_names_is_exported():
    named = set()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        text = page.read_text(encoding="utf-8")
        named.update(re.findall(r"(?<![\w/.-])cellsmith\.([A-Za-z]\w*)", text))
        for names in re.findall(r"from cellsmith import (.*)", text):
            named.update(re.findall(r"\w+", names))
    assert "relax" in named
    assert named - MAY_IMPORT.keys() <= set(cellsmith.__all__)


def test_editors_see_the_names_that_load_on_first_use():
    (block,) = [node for node in TREES["cellsmith"].body if isinstance(node, ast.If)]
    assert ast.unparse(block.test) == "TYPE_CHECKING"
    seen = {alias.name: node.module for node in block.body for alias in node.names}
    assert sorted(seen) == sorted(cellsmith.__all__) == sorted(cellsmith._HOMES)
    for name, module in seen.items():
        assert getattr(cellsmith, name) is getattr(import_module(module), name)
