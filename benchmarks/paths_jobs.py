"""The rows of paths.py: each feature as a call and as the words of a command, at three sizes."""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import paths_inputs as inputs
from homogenize import PARTICLES, POROUS
from measuring import saved, scratch

import cellsmith

COPPER = "C11=168.4,C12=121.4,C44=75.4"
CONDUCTORS = ["0:k=0.2", "1:k=40"]
TARGET = "E=0.2,nu=0.15"


class Case(NamedTuple):
    """One job, in Python and as the words of a command."""

    call: Callable[[], object]
    words: list[object] | None


class Row(NamedTuple):
    title: str
    sizes: list  # small, usual, and about ten times that
    case: Callable[..., Case]  # of a size
    sizes_text: str
    growth: float  # the large job over the usual one
    pictures: tuple[int, int] = (0, 0)  # that only the command draws, in the small job and in the large one


def flags(options):
    """Keywords as the command's options."""
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield from value if isinstance(value, tuple) else [value]


def written(name):
    return ["-o", scratch(name), "--overwrite"]


@cache
def model(d3=None):
    return cellsmith.load_model(d3=d3)


def on_atoms(name, structures, *, d3=None, **options):
    output = {"elastic": "out.json", "phonons": "phonons"}.get(name, "out.extxyz")
    words = [name, saved(structures), *written(output), *flags(options), *(["--d3", d3] if d3 else [])]
    if name == "neb":
        structures = list(zip(structures[::2], structures[1::2], strict=True))
    if options.keys() & {"trajectory", "plot"}:
        options["overwrite"] = True
    return Case(partial(getattr(cellsmith, name), structures, model(d3), **options), words)


def many(name, make, **options):
    return lambda size: on_atoms(name, make(size), **options)


def from_cifs(output, output_format):
    def case(count):
        source = inputs.cif_folder(count)
        options = {"output_format": output_format, "summary": scratch("summary.csv")}
        call = partial(cellsmith.relax_files, source, scratch(output), model(), overwrite=True, **options)
        return Case(call, ["relax", source, *written(output), *flags(options)])

    return case


def dynamics(**options):
    return lambda steps: on_atoms("md", inputs.alloy((2, 2, 2)), steps=steps, **options)


def calculator(repeats):
    atoms = inputs.alloy(repeats)
    atoms.calc = cellsmith.Calculator(model())

    def call():
        atoms.positions[0] += 0.001
        return atoms.get_forces()

    return Case(call, None)


def as_file(cell):
    """An array is saved. A path or a lattice's name stays."""
    if not isinstance(cell, np.ndarray):
        return cell
    np.save(path := scratch("cell.npy"), cell)
    return path


def homogenizing(cell, phases, read, words=(), **options):
    """`read` gives the function its cell."""
    words = ["homogenize", as_file(cell), *(f"--phase={phase}" for phase in phases), *flags(options), *words]
    return Case(lambda: cellsmith.homogenize(read(cell), phases, **options), words)


def array(make, phases, words=(), **options):
    return lambda shape: homogenizing(make(shape), phases, np.asarray, words, **options)


def image_file(make):
    return lambda shape: homogenizing(make(shape), POROUS, lambda path: cellsmith.read_image(path).labels)


def geometry(given, **options):
    return homogenizing(given, POROUS, partial(cellsmith.voxelize, **options), list(flags(options)))


def mesh(triangles):
    return geometry(inputs.ball(triangles), grid=32)


def polycrystal(edge):
    grains, table = inputs.polycrystal(edge)

    def call():
        image = cellsmith.read_image(grains, orientations=table)
        return cellsmith.homogenize(image.labels, image.phases({1: COPPER}))

    return Case(call, ["homogenize", grains, "--orientations", table, f"--phase=1:{COPPER}"])


def designing(**options):
    def case(grid):
        words = ["design", *flags({"grid": grid, "target": TARGET, **options}), *written("cell.nc")]
        return Case(partial(cellsmith.design, grid, target=TARGET, **options), words)

    return case


def gradient(grid):
    problem = cellsmith.DesignProblem(grid, TARGET)
    density = 0.3 + 0.4 * inputs.particles(grid)
    turns = itertools.cycle([density, 1 - density])  # so that no solve starts from its answer
    return Case(lambda: problem.value_and_gradient(next(turns)), None)


def exporting(cell, output, **options):
    call = partial(cellsmith.export, cell, scratch(output), overwrite=True, **options)
    return Case(call, ["export", as_file(cell), *written(output), *flags(options)])


def export_design(grid):
    cellsmith.design(grid, target=TARGET).save(path := scratch("design.nc"))
    return exporting(path, "out.3mf", tile=2)


def export_scan(output, **options):
    return lambda shape: exporting(inputs.scan(shape), output, **options)


def counted(title, counts, noun, case):
    text = "; ".join(f"{count:,}" for count in counts)
    return Row(title, counts, case, f"{text} {noun}", counts[2] / counts[1])


def supercells(title, repeats, case):
    return counted(title, [4 * math.prod(each) for each in repeats], "atoms", case)._replace(sizes=repeats)


def grids(title, shapes, case):
    text = "; ".join("\N{MULTIPLICATION SIGN}".join(map(str, shape)) for shape in shapes)
    return Row(title, shapes, case, text, math.prod(shapes[2]) / math.prod(shapes[1]))


def cubes(title, edges, case):
    return Row(title, edges, case, "; ".join(f"{edge}³" for edge in edges), (edges[2] / edges[1]) ** 3)


LARGE = [(2, 2, 2), (7, 7, 6), (15, 14, 14)]
MEDIUM = [(2, 2, 2), (4, 4, 3), (8, 8, 8)]
FLAT = [(30, 20), (450, 350), (1400, 1100)]
SOLID = [(12, 11, 10), (50, 45, 40), (108, 97, 86)]
COARSE = [(12, 11, 10), (26, 23, 20), (55, 50, 44)]
DESIGNS = [(20, 18, 16), (32, 30, 28), (70, 64, 60)]
STEPS = [10, 100, 1000]
RECORDS = {"trajectory": scratch("md.extxyz"), "log": scratch("md.csv"), "plot": scratch("md.png")}
FIELDS = ["--fields", scratch("fields.vti"), "--plot", scratch("plot.png"), "--overwrite"]
STEPS_FILE = scratch("steps.traj")
ROWS = [
    counted("evaluate", [1, 200, 2000], "alloys", many("evaluate", inputs.alloys)),
    supercells("evaluate, one cell", LARGE, many("evaluate", inputs.alloy)),
    supercells("Calculator", LARGE, calculator),
    counted("relax", [1, 30, 300], "alloys", many("relax", inputs.alloys)),
    supercells("relax, one cell", MEDIUM, many("relax", inputs.alloy)),
    counted("relax --minimum", [1, 10, 100], "alloys", many("relax", inputs.alloys, minimum=True)),
    counted("relax --d3", [1, 30, 300], "alloys", many("relax", inputs.alloys, d3="pbe")),
    counted(
        "relax --trajectory", [1, 30, 300], "alloys", many("relax", inputs.alloys, trajectory=STEPS_FILE)
    ),
    counted(
        "relax --keep-symmetry", [1, 30, 300], "crystals", many("relax", inputs.crystals, keep_symmetry=True)
    ),
    counted("relax, fixed atoms", [1, 10, 100], "slabs", many("relax", inputs.slabs)),
    counted("relax, CIFs to CIFs", [1, 50, 500], "files", from_cifs("cifs", "cif")),
    counted("relax, CIFs to a database", [1, 50, 500], "files", from_cifs("out.db", "db")),
    counted("elastic", [1, 2, 20], "alloys", many("elastic", inputs.alloys)),
    counted("phonons", [1, 2, 20], "crystals", many("phonons", inputs.crystals))._replace(pictures=(1, 20)),
    counted("neb", [1, 2, 20], "hops", many("neb", inputs.hops)),
    counted("md, 32 atoms", STEPS, "steps", dynamics()),
    counted("md, npt with swaps", STEPS, "steps", dynamics(ensemble="npt", swap="Cu:Ni")),
    counted("md, every step recorded and plotted", STEPS, "steps", dynamics(every=1, **RECORDS)),
    grids("homogenize, 2D", FLAT, array(inputs.particles, PARTICLES)),
    grids("homogenize, 3D", SOLID, array(inputs.particles, PARTICLES)),
    grids("homogenize, conductivity", SOLID, array(inputs.particles, CONDUCTORS)),
    grids("homogenize, PNG slices", SOLID, image_file(inputs.png_slices)),
    grids("homogenize, a TIFF scan", SOLID, image_file(inputs.tiff_scan)),
    grids("homogenize --refine 2", COARSE, array(inputs.scan, POROUS, refine=2)),
    grids(
        "homogenize --fields --plot", SOLID, array(inputs.particles, PARTICLES, FIELDS, load="xx")
    )._replace(pictures=(1, 1)),
    cubes("homogenize octet", [16, 32, 68], lambda edge: geometry("octet", volume=0.2, grid=edge)),
    counted("homogenize, an STL file", [320, 20_480, 327_680], "triangles", mesh),
    cubes("homogenize, a polycrystal", [12, 40, 86], polycrystal),
    grids("design --phase-field, 2D", [(40, 30), (150, 100), (480, 320)], designing(phase_field=1)),
    grids("design --phase-field, 3D", COARSE, designing(phase_field=1)),
    grids("design, 2D", [(40, 30), (100, 70), (300, 200)], designing()),
    grids("design, 3D", DESIGNS, designing()),
    grids("DesignProblem.value_and_gradient", SOLID, gradient),
    grids("export a design, tiled, .3mf", DESIGNS, export_design),
    cubes(
        "export gyroid, .stl",
        [24, 48, 104],
        lambda edge: exporting("gyroid", "out.stl", volume=0.3, grid=edge),
    ),
    grids("export, .stl", SOLID, export_scan("out.stl")),
    grids("export, .3mf", SOLID, export_scan("out.3mf")),
    grids("export, .svg", FLAT, export_scan("out.svg")),
    grids("export, .vti", SOLID, export_scan("out.vti")),
    grids("export, .png", SOLID, export_scan("out.png")),
]
