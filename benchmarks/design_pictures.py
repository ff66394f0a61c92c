"""Draws the manual's pictures by running its own commands.

python benchmarks/design_pictures.py FOLDER [DESIGNS]

The gallery has a panel for each `cellsmith design` in the README, and the report is that of the first one in
docs/design.md. The folder DESIGNS keeps their results, and those that it holds are not made again.
"""

import re
import shlex
import sys
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from measuring import command, scratch
from PIL import Image

import cellsmith
from cellsmith.topology.files.block import CellBlock
from cellsmith.topology.files.report import draw_cells
from cellsmith.topology.files.subjects import of_design

ROOT = Path(__file__).parents[1]
PANEL_INCHES = 3.2
TITLE_LETTERS = 40
TILES = {2: 3, 3: 2}


def options_in(page):
    return re.findall(r"^cellsmith design (.*) -o \S+\.nc", (ROOT / page).read_text(), re.MULTILINE)


def designed(options, folder):
    path = folder / (re.sub(r"[^\w.=-]+", "_", options).strip("-") + ".nc")
    command("design", *shlex.split(options), "-o", path, "--resume")
    cell = cellsmith.Design.load(path)
    if not cell.converged:
        sys.exit(f"cellsmith design {options} misses its goal: {' '.join(cell.shortfalls)}")
    return cell


def outcome(cell):
    if cell.target is not None:
        return f"{cell.volume:.0%} solid, {cell.miss:.2%} from the target"
    name = {"bulk": "K", "shear": "G", "conductivity": "k"}[cell.settings.maximize]
    return f"{name} is {cell.bound_shares[name]:.1%} of the bound"


def draw_gallery(path, folder):
    panels = options_in("README.md")
    figure = Figure(figsize=(PANEL_INCHES * len(panels), PANEL_INCHES + 0.7), layout="constrained")
    for panel, options in zip(figure.subfigures(1, len(panels), squeeze=False)[0], panels, strict=True):
        cell = designed(options, folder)
        spacing = np.array(cell.settings.spacing)
        counts = [TILES[len(spacing)]] * len(spacing)
        draw_cells(panel.add_subplot(), CellBlock(of_design("cell", cell), counts, spacing))
        unbroken = re.sub(r" (?!--)", "\N{NO-BREAK SPACE}", options)
        lines = textwrap.fill(unbroken, TITLE_LETTERS, break_on_hyphens=False)
        panel.suptitle(lines, family="monospace", fontsize=9)
        panel.supxlabel(outcome(cell), fontsize=11)
    figure.savefig(path, dpi=120)


def main(images, folder=None):
    folder = Path(folder or scratch("designs"))
    folder.mkdir(parents=True, exist_ok=True)
    gallery, report = Path(images, "designs.png"), Path(images, "report.png")
    draw_gallery(gallery, folder)
    cellsmith.export(designed(options_in("docs/design.md")[0], folder), report, overwrite=True)
    for path in (gallery, report):
        Image.open(path).convert("RGB").save(path, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
