"""ASE's side of neb.py: its climbing-image band from IDPP, with the improved tangent, on our model."""

import time
import warnings

import numpy as np
from ase.calculators.calculator import Calculator
from ase.mep import NEB
from ase.mep.neb import NEBOptimizer
from ase.optimize import BFGS, FIRE, LBFGS

OPTIMIZERS = {"FIRE": FIRE, "LBFGS": LBFGS, "ODE": NEBOptimizer, "BFGS": BFGS}
MOST_STEPS = 200


class SameCriterion(NEB):
    """The ODE optimizer would stop on the largest component of a force, and the others on its length."""

    def get_residual(self):
        return np.linalg.norm(self.get_forces(), axis=1).max()


def ase_band(start, end, calculator, optimizer, images, fmax):
    """Each image has a calculator of its own that remembers it, so only one that has moved costs a call."""
    calls = []

    class Counting(Calculator):
        implemented_properties = ("energy", "forces")

        def calculate(self, atoms, properties, changes):
            super().calculate(atoms)
            calls.append(None)
            self.results = {
                name: calculator.get_property(name, atoms) for name in self.implemented_properties
            }

    band = [start.copy() for _ in range(images + 1)] + [end.copy()]
    neb = SameCriterion(band, climb=True, method="improvedtangent")
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        neb.interpolate("idpp", mic=True, apply_constraint=True)
        for image in band:
            image.calc = Counting()
        try:
            OPTIMIZERS[optimizer](neb, logfile=None).run(fmax=fmax, steps=MOST_STEPS)
            converged = neb.get_residual() <= fmax
            energies = [image.get_potential_energy() for image in band]
        except Exception:  # the band flew apart, or the optimizer gave up
            return {"converged": False, "calls": len(calls)}
    return {
        "converged": bool(converged),
        "calls": len(calls),
        "energies": energies,
        "saddle": band[np.argmax(energies)].positions.tolist(),
        "seconds": time.process_time() - began,
    }
