"""What is measured of a part's geometry, and the limits that it must keep, in the spacing's unit."""

from dataclasses import dataclass
from typing import NamedTuple


class Limits(NamedTuple):
    min_feature: float
    min_gap: float | None = None
    open: bool = False


@dataclass(frozen=True)
class Form:
    """Results and checkpoints store these fields by their names. A width is None without a neck."""

    dimension: int
    area: float  # of the surface in one cell; in 2D, the length of the outline
    specific_area: float  # that over the cell's volume
    feature: float | None  # the width of the thinnest member or neck
    gap: float | None  # of the narrowest gap or window
    pore: float  # the diameter of the largest ball in the void
    throat: float  # of the largest that can travel through the tiled cells
    cavities: list[float]  # each sealed void's share of the cell
    joined: bool  # whether it is one piece, which joins its neighbours in every direction

    def lines(self) -> list[str]:
        """For the report."""
        widths = {"thinnest member": self.feature, "narrowest gap": self.gap, "largest pore": self.pore}
        if self.throat:
            widths["widest throat"] = self.throat
        sizes = ", ".join(f"{name} {width:.3g}" for name, width in widths.items() if width)
        lines = [f"{sizes.capitalize()}."] if sizes else []
        if self.dimension == 2:
            return [
                *lines,
                f"The outline is {self.area:.4g} long, or {self.specific_area:.3g} per unit area.",
            ]
        lines.append(f"The surface area is {self.area:.4g}, or {self.specific_area:.3g} per unit volume.")
        if not self.cavities:
            return [*lines, "No sealed cavities."]
        sealed = f"{len(self.cavities)}, with {sum(self.cavities):.2%} of the cell"
        return [*lines, f"Sealed cavities, which trap powder or resin: {sealed}. --open prevents them."]


def breaches(form: Form, limits: Limits) -> list[str]:
    """How a part falls short."""
    found = (
        [] if form.joined else ["The solid is not one piece that joins its neighbours in every direction."]
    )
    widths = {
        "thinnest member": (form.feature, limits.min_feature),
        "narrowest gap": (form.gap, limits.min_gap),
    }
    for name, (width, least) in widths.items():
        if width is not None and least is not None and width < least:
            found.append(f"The {name} is {width:.4g} wide, and must be at least {least:g}.")
    if limits.open and form.cavities:
        found.append(f"The cell is not open: {sum(form.cavities):.2%} of it is sealed.")
    return found
