"""Every option of homogenize, design, export and DesignProblem changes the answer, or is refused by name.

Options are found by introspection, so a new one fails here until it has a case. An answer is what was
computed or written, and never the settings that a result repeats.
"""

import inspect
import json
import re
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import tifffile
import trimesh
import typer
from support import ROOT
from typer.testing import CliRunner

import cellsmith
from cellsmith import Design, InputError
from cellsmith.cli import app
from cellsmith.topology.files.checkpoint import Interrupted

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.MissedTarget", "ignore::cellsmith.NotConverged")

LABELS = np.random.default_rng(0).integers(2, size=(4, 3), dtype="u1").repeat(4, 0).repeat(4, 1)
BLOCK = np.stack([LABELS, 1 - LABELS], -1)
DISC = (np.hypot(*np.indices(LABELS.shape) - 5.5) < 4.5).astype("u1")
DENSITY = np.random.default_rng(1).uniform(0.3, 0.9, (16, 16))
ELASTIC = ["0:E=1,nu=0.3", "1:E=9,nu=0.2"]
CONDUCTING = ["0:k=1", "1:k=9"]
TARGET = "K=0.1,G=0.05"
GREY = {"phase_field": 1.0}
AIMLESS = {"target": None, "volume": 0.5}
AUXETIC = {"target": None, "minimize": "poisson"}


class Case(NamedTuple):
    """`option=value` is added to the usual call, which is first changed by `context`."""

    option: str
    value: object
    context: dict = {}  # noqa: RUF012
    refused: bool = False


def refused(option, value, context=None):
    return Case(option, value, context or {}, refused=True)


DEVICE = [Case("precision", "double"), refused("precision", "half"), refused("device", "cuda:99")]
SOLVING = [
    Case("spacing", (1, 2)),
    Case("plane", "stress"),
    Case("tolerance", 0.1),
    Case("max_iterations", 1),
    Case("preconditioner", "fft"),
    Case("boundary", "mirror", {"boundary": "periodic"}),
    Case("crop", "0:12,2:12"),
    Case("element", "q1"),
    Case("refine", 2),
    refused("boundary", "open"),
    refused("crop", "0:12,0:13"),
    refused("crop", "0:12"),
    refused("element", "q2"),
    refused("refine", 3),
    refused("plane", ""),
    refused("tolerance", 0.0),
    refused("max_iterations", 0),
]
POSING = [
    *DEVICE,
    Case("target", "K=0.2,G=0.05"),
    Case("maximize", "shear", AIMLESS | {"maximize": "bulk"}),
    Case("minimize", "poisson", AIMLESS),
    Case("volume", 0.7),
    Case("solid", "E=2,nu=0.2"),
    Case("spacing", (1, 1.2)),
    Case("plane", "stress"),
    Case("phase_field", 2.0, GREY),
    Case("density", "element", GREY),
    Case("interface_width", 2.0, GREY),
    Case("void", 0.01, GREY),
    Case("penalty", 3.0, GREY),
    refused("maximize", "bulk"),
    refused("minimize", "poisson"),
    refused("plane", "strain", {"grid": (4, 4, 4)}),
    refused("plane", "stress", {"target": "k=0.3"}),
    refused("tolerance", 0.0),
]
OBJECTIVE = [Case("objective", lambda c: -c[0, 0], AIMLESS), refused("objective", lambda c: -c[0, 0])]
DESIGNING = [
    *POSING,
    Case("grid", (16, 18)),
    Case("symmetry", "mirror"),
    Case("min_feature", 4.0),
    Case("min_gap", 4.0),
    Case("open", True, {"grid": (10, 10, 10), "target": "k=0.5"}),
    Case("tolerance", 0.9),
    Case("tolerance", 1e-6, GREY | {"volume": 0.5}),
    Case("attempts", 2, {"target": "E=0.05,nu=-0.8"}),
    refused("tolerance", 0.001),
    Case("seed", 1),
    Case("seed", 1, GREY),
    Case("start", "start.npy"),
    Case("optimizer", "newton"),
    Case("max_evaluations", 3),
    Case("frames", 2),
    refused("min_feature", 3.0, GREY),
    refused("min_gap", 3.0, GREY),
    refused("min_gap", 0.5),
    refused("open", True),
    refused("open", True, GREY | {"grid": (4, 4, 4)}),
    refused("density", "element"),
    refused("attempts", 2, GREY),
    refused("tolerance", 0.1, GREY),
    refused("tolerance", 0.1, AUXETIC),
    refused("seed", 1, GREY | {"start": "start.npy"}),
]
OF_IMAGE = {"design": "disc.npy"}
OF_RAW = {"design": "labels.raw", "shape": (16, 12)}
OF_LATTICE = {"design": "gyroid", "volume": 0.5, "grid": 8}
EXPORTING = [
    Case("design", "other.nc"),
    Case("tile", (2, 1)),
    Case("size", 7.0),
    Case("thickness", 3.0),
    Case("one_piece", True, {"design": "other.nc"}),
    Case("voxels", True, OF_IMAGE),
    Case("solid", 0, OF_IMAGE),
    Case("spacing", (1, 2), OF_IMAGE),
    Case("crop", "0:12,2:12", OF_IMAGE),
    Case("boundary", "mirror", OF_IMAGE | {"tile": (2, 1)}),
    Case("axes", "yx", OF_IMAGE),
    Case("shape", (12, 16), OF_RAW),
    Case("dtype", "uint16", OF_RAW | {"shape": (8, 12)}),
    Case("variable", "b", {"design": "labels.h5", "variable": "a"}),
    *(refused(name, "2") for name in ("solid", "spacing", "crop", "boundary", "shape", "dtype", "axes")),
    *(refused(name, 2, cell) for name in ("volume", "grid") for cell in ({}, OF_IMAGE)),
    *(refused(name, "2", OF_LATTICE) for name in ("solid", "crop", "boundary", "variable")),
]


def exporting(output):
    """The cases that name the output, whose keyword differs between Python and the command."""
    return [
        Case(output, "out.npy"),
        Case("overwrite", True, {output: "old.stl"}),
        Case("size", 7.0, {output: "out.vti"}),
        Case("size", 7.0, {output: "out.svg"}),
        Case("volume", 0.8, OF_LATTICE | {output: "out.npy"}),
        Case("grid", (8, 8, 16), OF_LATTICE | {output: "out.npy"}),
        Case("spacing", (1, 1, 2), OF_LATTICE | {output: "out.vti"}),
        *(Case("tile", (3, 1), {output: f"out.{kind}"}) for kind in ("3mf", "svg", "vti", "npy", "png")),
        *(refused("voxels", True, {output: f"out.{kind}"}) for kind in ("vti", "npy")),
        *(refused("size", 7.0, {output: f"out.{kind}"}) for kind in ("npy", "png")),
        *(refused("thickness", 3.0, {output: f"out.{kind}"}) for kind in ("svg", "vti", "npy", "png")),
        *(refused("one_piece", True, {output: f"out.{kind}"}) for kind in ("vti", "npy", "png")),
    ]


def report(*progress):
    with open("out.log", "a") as log:
        print(*progress, file=log)


def of_design(found):
    frames = None if found.frames is None else found.frames.tolist()
    return found.density.tolist(), found.tensor.tolist(), found.shortfalls, found.counts, frames


def call_homogenize(**options):
    found = cellsmith.homogenize(**options)
    return found.tensor.tolist(), {name: field.tolist() for name, field in found.fields.items()}


def call_design(**options):
    try:
        return of_design(cellsmith.design(**options))
    except Interrupted:
        return "interrupted"


def call_export(**options):
    cellsmith.export(**options)


def call_problem(**options):
    problem = cellsmith.DesignProblem(**options)
    value, gradient = problem.value_and_gradient(np.resize(DENSITY, options["grid"]))
    return value, gradient.tolist()


def command(name):
    """A function that runs the command with the options that its keywords stand for."""
    parameters = {
        parameter.name: parameter for parameter in typer.main.get_command(app).commands[name].params
    }

    def call(**options):
        words = [name]
        for option, value in options.items():
            flag = parameters[option].opts[0]
            if not flag.startswith("-"):
                words.append(value)
            elif value is True:
                words.append(flag)
            elif isinstance(value, list):
                words += [word for item in value for word in (flag, item)]
            elif value is not None:
                words += [flag, " ".join(map(str, value)) if isinstance(value, tuple) else str(value)]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code in (0, 1), done.output
        if options.get("as_json"):
            return json.loads(done.stdout).keys()
        # Of a text, the rows of the tensor, which come before anything repeats a setting.
        return re.findall(r"(?m)^  [xyz]{1,2} +-?\d.*", done.stdout)

    return call, set(parameters)


def function(call, public):
    return call, set(inspect.signature(public).parameters)


class Entry(NamedTuple):
    call: object
    options: set
    usual: dict
    cases: list


RAW = {"image": "labels.raw", "shape": (16, 12)}
LATTICE = {"image": "gyroid", "volume": 0.4, "grid": 6, "phase": ["1:k=1"]}
MESH = {"image": "cube.stl", "grid": 6, "phase": ["1:k=1"]}
GRAINS = {"orientations": "small.csv", "angles": "degrees", "phase": ["1:k=1,5,9"]}
USUAL_DESIGN = {"grid": (16, 16), "target": TARGET, "max_evaluations": 2, "attempts": 1}
ENTRIES = {
    "homogenize()": Entry(
        *function(call_homogenize, cellsmith.homogenize),
        {"labels": LABELS, "phases": ELASTIC},
        [
            *DEVICE,
            *SOLVING,
            Case("labels", 1 - LABELS),
            Case("sharp", True, {"labels": DISC, "refine": 2}),
            Case("phases", CONDUCTING),
            Case("load", "xy", {"load": "xx"}),
            Case("progress", report),
            refused("plane", "strain", {"labels": BLOCK}),
            refused("plane", "stress", {"phases": CONDUCTING}),
            refused("tolerance", "1e-3"),
            refused("max_iterations", 2.5),
            refused("progress", True),
            refused("ranks", 2),
            refused("tolerence", 0.1),
        ],
    ),
    "design()": Entry(
        *function(call_design, cellsmith.design),
        USUAL_DESIGN,
        [
            *DESIGNING,
            *OBJECTIVE,
            Case("checkpoint", "out.resume"),
            Case("resume", True, {"checkpoint": "old.resume"}),
            Case("stop", lambda: True),
            Case("progress", report),
            refused("resume", True),
            refused("checkpoint", True),
            refused("stop", True),
            refused("progress", True),
            refused("ranks", 2),
            refused("max_iterations", 9),
        ],
    ),
    "export()": Entry(
        *function(call_export, cellsmith.export),
        {"design": "cell.nc", "path": "out.stl"},
        [*EXPORTING, *exporting("path"), refused("size", "7"), refused("tiles", 2)],
    ),
    "DesignProblem()": Entry(
        *function(call_problem, cellsmith.DesignProblem),
        {"grid": (16, 16), "target": TARGET},
        [
            *POSING,
            *OBJECTIVE,
            Case("grid", (16, 18)),
            Case("tolerance", 0.1),
            refused("phase_field", None),
            refused("symmetry", "mirror"),
            refused("optimizer", "newton"),
            *(refused(name, 2) for name in ("seed", "attempts", "max_evaluations", "frames", "min_feature")),
        ],
    ),
    "homogenize": Entry(
        *command("homogenize"),
        {"image": "labels.npy", "phase": ELASTIC},
        [
            *(case._replace(context={"fields": "out.vti"}) for case in DEVICE),  # too few digits are printed
            *SOLVING,
            Case("image", "labels.tif"),
            Case("sharp", True, {"image": "disc.npy", "refine": 2}),
            Case("phase", CONDUCTING),
            Case("shape", (12, 16), RAW),
            Case("dtype", "uint16", RAW | {"shape": (8, 12), "phase": [*ELASTIC[:1], "257:E=9,nu=0.2"]}),
            Case("variable", "b", {"image": "labels.h5", "variable": "a"}),
            Case("axes", "yx"),
            Case("orientations", "large.csv", GRAINS),
            Case("angles", "radians", GRAINS),
            Case("volume", 0.6, LATTICE),
            Case("grid", (6, 6, 8), LATTICE),
            Case("box", (-1, 3, 0, 2, 0, 1), MESH),
            Case("image", "diamond", LATTICE),
            Case("spacing", (1, 1, 2), LATTICE),
            Case("refine", 2, LATTICE),
            Case("output", "out.json"),
            Case("fields", "out.vti"),
            Case("load", "xy", {"fields": "out.vti"}),
            Case("plot", "out.png"),
            Case("as_json", True),
            Case("overwrite", True, {"output": "old.json"}),
            refused("plane", "strain", {"image": "block.npy"}),
            refused("plane", "stress", {"phase": CONDUCTING}),
            refused("shape", (3, 3), {"axes": "yx"}),
            *(refused("dtype", "uint8", {"image": f"labels.{kind}"}) for kind in ("npy", "tif", "h5")),
            *(refused("variable", "a", image) for image in ({}, RAW, {"image": "labels.tif"})),
            refused("axes", ""),
            refused("angles", "degrees"),
            refused("angles", "turns", GRAINS),
            refused("volume", 0.4),
            refused("volume", None, LATTICE),
            refused("grid", 8),
            *(refused("box", (0, 1, 0, 1, 0, 1), cell) for cell in ({}, LATTICE)),
            refused("sharp", True, LATTICE),
            refused("crop", "0:4,0:4,0:4", LATTICE),
            *(refused(name, "2", LATTICE) for name in ("shape", "dtype", "variable", "axes", "angles")),
            refused("orientations", "large.csv", LATTICE),
            refused("load", "xy"),
            refused("overwrite", True),
        ],
    ),
    "design": Entry(
        *command("design"),
        USUAL_DESIGN | {"output": "out.nc"},
        [
            *DESIGNING,
            Case("output", "out.2.nc"),
            Case("as_json", True),
            Case("overwrite", True, {"output": "old.nc"}),
            Case("resume", True, {"output": "old.nc"}),
        ],
    ),
    "export": Entry(
        *command("export"),
        {"design": "cell.nc", "output": "out.stl"},
        [*EXPORTING, *exporting("output"), Case("as_json", True)],
    ),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, array in (("labels", LABELS), ("block", BLOCK), ("disc", DISC), ("start", DENSITY)):
        np.save(folder / f"{name}.npy", array)
    tifffile.imwrite(folder / "labels.tif", LABELS)
    LABELS.T.tofile(folder / "labels.raw")
    with h5py.File(folder / "labels.h5", "w") as file:
        file.update(a=LABELS, b=1 - LABELS)
    trimesh.creation.box((4, 4, 3)).apply_translation((2, 2, 1.5)).export(folder / "cube.stl")
    (folder / "small.csv").write_text("0,1,0,0\n1,2,0,0\n")
    (folder / "large.csv").write_text("0,10,0,0\n1,70,0,0\n")
    cell = Design.load(ROOT / "tests" / "samples" / "design-1.nc")
    cell.save(folder / "cell.nc")
    cell.solid[:] = False
    cell.solid[:5] = cell.solid[9:11] = True  # two pieces
    cell.save(folder / "other.nc")
    cellsmith.design(**USUAL_DESIGN).save(folder / "old.nc")
    with pytest.raises(Interrupted):
        cellsmith.design(**USUAL_DESIGN | {"seed": 5}, checkpoint=folder / "old.resume", stop=lambda: True)
    for name in ("old.stl", "old.json"):
        (folder / name).write_text("old")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def content(path):
    """What a file holds besides its settings."""
    if path.suffix == ".nc":
        return of_design(Design.load(path))
    if path.suffix == ".vti":
        return re.sub(rb"(?s)<FieldData>.*?</FieldData>", b"", path.read_bytes())
    return path.suffix == ".resume" or path.read_bytes()


def answer(entry, options, inputs, folder, monkeypatch):
    """What a call returns and writes, or its refusal."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name, data in inputs.items():
        Path(name).write_bytes(data)
    try:
        returned = entry.call(**options)
    except InputError as error:
        return error
    return returned, {p.name: content(p) for p in folder.iterdir() if p.read_bytes() != inputs.get(p.name)}


@pytest.mark.parametrize("name", ENTRIES)
def test_every_option_has_a_case(name):
    entry = ENTRIES[name]
    assert entry.options <= {case.option for case in entry.cases}
    # A GPU and several ranks show in tests of their own. Any other option must be seen to act here.
    assert entry.options - {case.option for case in entry.cases if not case.refused} <= {"device", "ranks"}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, id=f"{name}-{case.option}")
        for name in ENTRIES
        for case in ENTRIES[name].cases
    ],
)
def test_an_option_is_honoured_or_refused(name, case, inputs, tmp_path, monkeypatch):
    entry = ENTRIES[name]
    usual = entry.usual | case.context
    given = answer(entry, usual | {case.option: case.value}, inputs, tmp_path / "with", monkeypatch)
    if case.refused:
        assert isinstance(given, InputError) and case.option in str(given).replace(str(tmp_path), "")
    elif (name, case.option) == ("design()", "resume"):  # it reads the checkpoint, which is of another seed
        assert "seed was 5" in str(given)
    else:
        assert not isinstance(given, InputError), given
        assert given != answer(entry, usual, inputs, tmp_path / "without", monkeypatch)


@pytest.mark.parametrize("name", ENTRIES)
def test_the_same_call_gives_the_same_answer(name, inputs, tmp_path, monkeypatch):
    """Or else any option would seem to act."""
    entry = ENTRIES[name]
    first, second = (answer(entry, entry.usual, inputs, tmp_path / n, monkeypatch) for n in "ab")
    assert first == second
