"""Runs the manual. A page's sh blocks are one script and its python blocks are one program, in page order."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import cellsmith
from cellsmith.core.ranks import Ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program(page):
    """All blocks as one Python program. A shell block stops at its first error."""
    shell = "import subprocess; subprocess.run(['bash', '-ec', {!r}], check=True)"
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return "\n".join(shell.format(text) if kind == "sh" else text for kind, text in blocks)


EXAMPLES = [
    pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else [pytest.mark.slow])
    for page in PAGES
    if program(page)
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    call = [sys.executable, "-c", program(page)]
    done = subprocess.run(call, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"


REFERENCE = (ROOT / "docs/python.md").read_text(encoding="utf-8")
SHARED = "device=None, precision=None, head=None, d3=None, format=None, types=None"
INNER = {"known", "admit"}  # of read_image, for the command


def defaults(function):
    parameters = inspect.signature(function).parameters
    return {name: (given.kind, given.default) for name, given in parameters.items() if name not in INNER}


def test_the_reference_has_every_name():
    assert [name for name in cellsmith.__all__ if not re.search(rf"[`\n]{name}[`(]", REFERENCE)] == []


@pytest.mark.parametrize(("name", "parameters"), re.findall(r"^(\w+)\(([^()]*)\)$", REFERENCE, re.MULTILINE))
def test_the_reference_has_the_true_signatures(name, parameters):
    documented = eval(f"(lambda {parameters.replace('...', SHARED)}: None)", {"ALONE": Ranks()})
    assert defaults(documented) == defaults(getattr(cellsmith, name))


@pytest.mark.parametrize("name", re.findall(r"^(\w+)\([^()]*\)$", REFERENCE, re.MULTILINE))
def test_an_unknown_keyword_is_an_input_error(name):
    with pytest.raises(cellsmith.InputError, match="unknown option misspelt"):
        getattr(cellsmith, name)(misspelt=1)


@pytest.mark.parametrize("name", ["evaluate", "relax", "elastic", "phonons", "neb", "md"])
def test_the_reference_has_the_keywords_of_jobs(name):
    (row,) = re.findall(rf"^\|[^|]*`{name}_files`[^|]*\|([^|]*)\|", REFERENCE, re.MULTILINE)
    documented = {*defaults(getattr(cellsmith, name)), *re.findall(r"`(\w+)`", row)} - {"structures", "pairs"}
    documented |= {"inputs", "output", "resume", "overwrite"}
    assert documented == set(defaults(getattr(cellsmith, f"{name}_files")))


def test_a_design_has_what_the_reference_says():
    table = REFERENCE.partition("### Design")[2].partition("## Errors")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)\|", table, re.MULTILINE)))
    cell = cellsmith.Design.load(ROOT / "tests/samples/design-2.nc")
    assert names and [name for name in names if not hasattr(cell, name)] == []
