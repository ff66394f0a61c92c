"""D3 from its makers' library, and structures whose tail is not that of a uniform crystal."""

import numpy as np
from ase import Atoms
from ase.build import bcc110, bulk, fcc111, graphene, molecule, nanotube
from ase.calculators.calculator import Calculator
from ase.stress import full_3x3_to_voigt_6_stress
from ase.units import Bohr, Hartree
from dftd3 import interface

DAMPINGS = {
    "bj": interface.RationalDampingParam,
    "zero": interface.ZeroDampingParam,
    "bjm": interface.ModifiedRationalDampingParam,
}
CONVERGED_REACH = 300.0  # bohr. The tail of a sheet or a wire beyond it is under 0.002 meV an atom


class Reference(Calculator):
    """Ewald's sum for a crystal, a very long one for a sheet or a wire, and the defaults for a molecule."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, functional="pbe", damping="bj"):
        super().__init__()
        self.damping = DAMPINGS[damping](method=functional, atm=False)

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        cell = atoms.cell.complete().array / Bohr
        cell[~atoms.pbc] *= 10 * CONVERGED_REACH  # the library repeats a cell along all three vectors
        lattice = (cell, np.full(3, True)) if atoms.pbc.any() else ()
        centred = atoms.positions / Bohr + cell[~atoms.pbc].sum(axis=0) / 2
        model = interface.DispersionModel(atoms.numbers, centred, *lattice)
        if atoms.pbc.all():
            model.set_ewald_summation(mesh=-1, tolerance=1e-6)
        elif atoms.pbc.any():
            model.set_realspace_cutoff(disp2=CONVERGED_REACH, disp3=40.0, cn=40.0)
        found = model.get_dispersion(self.damping, grad=True)
        self.results = {
            "energy": Hartree * float(found["energy"]),
            "forces": -Hartree / Bohr * found["gradient"],
            "stress": Hartree * full_3x3_to_voigt_6_stress(found["virial"]) / (atoms.cell.volume or np.inf),
        }


def graphite(c=6.7):
    sites = [(0, 0, 0.25), (0, 0, 0.75), (1 / 3, 2 / 3, 0.25), (2 / 3, 1 / 3, 0.75)]
    return Atoms("C4", scaled_positions=sites, cell=[2.46, 2.46, c, 90, 90, 120], pbc=True)


def uneven():
    """By name."""
    open_wire = bulk("Au", cubic=True) * (2, 2, 1)
    open_wire.pbc = (False, False, True)
    boxed_wire = bulk("W", cubic=True) * (3, 3, 1)
    boxed_wire.cell[:2] *= 3
    cage = bulk("Au", cubic=True) * 4
    cage = cage[((cage.positions < 2.5).sum(axis=1) >= 2)]  # rods along the cell's edges
    return {
        "slab": fcc111("Pt", (1, 1, 5), vacuum=10, periodic=True),
        "slab in a long box": fcc111("Cu", (1, 1, 6), vacuum=25, periodic=True),
        "open slab": fcc111("Ag", (1, 1, 4)),
        "open slab of tungsten": bcc110("W", (1, 1, 3)),
        "sheet": graphene(),
        "tube": nanotube(6, 0),
        "open wire": open_wire,
        "boxed wire": boxed_wire,
        "boxed molecule": molecule("C6H6", vacuum=6, pbc=True),
        "porous": cage,
    }
