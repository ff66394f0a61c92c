"""Draws docs/images from fresh designs: python benchmarks/design_pictures.py FOLDER"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import cellsmith
from cellsmith.topology.files.report import draw_cells

PANELS = [
    ((256, 256), {"target": "E=0.08,nu=-0.3", "symmetry": "mirror"}, "E = 0.08, nu = -0.3"),
    (
        (128, 128),
        {"maximize": "bulk", "volume": 0.4, "symmetry": "isotropic"},
        "Stiffest isotropic, 40% solid",
    ),
    ((96, 96, 96), {"target": "K=0.06,G=0.03", "symmetry": "cubic"}, "K = 0.06, G = 0.03, cubic"),
    ((96, 96, 96), {"maximize": "bulk", "volume": 0.3, "symmetry": "cubic"}, "Stiffest, 30% solid"),
]


def main(folder):
    figure, pictures = (
        Figure(figsize=(12, 3.8), layout="constrained"),
        [folder / "designs.png", folder / "report.png"],
    )
    for axes, (grid, options, title) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        cell = cellsmith.design(grid, **options)
        draw_cells(axes, cell, [2] * len(grid))
        outcome = (
            f"{cell.miss:.2%} from the target"
            if "target" in options
            else f"{cell.bound_shares['K']:.1%} of the bound"
        )
        axes.set_title(f"{title}\n{outcome}", fontsize=11)
    figure.savefig(pictures[0], dpi=100, bbox_inches="tight")
    cellsmith.export(cellsmith.design((64, 64), target="E=0.08,nu=-0.3"), pictures[1], overwrite=True)
    for path in pictures:
        Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
