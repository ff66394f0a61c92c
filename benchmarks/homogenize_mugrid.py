"""The peer's side of `homogenize.py peer`. It runs in an environment with `mugrid`, and prints JSON.

Each load case is stopped at the first iteration whose C_ii is within the tolerance of the exact value, which
no real stopping rule could know, and the time of that check is not counted.
"""

import json
import sys
import time

import muGrid
import numpy as np
from muGrid import Preconditioners, Solvers

VOIGT = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]


class Done(Exception):
    pass


class Problem:
    def __init__(self, young, poisson):
        self.operator = muGrid.IsotropicStiffnessOperator(3, [1.0] * 3)
        self.engine = muGrid.FFTEngine(young.shape, ghosts=1)
        self.lame, self.shear = self.field("lambda"), self.field("mu")
        self.shear.p[...] = young / (2 + 2 * poisson)
        self.lame.p[...] = young * poisson / (1 + poisson) / (1 - 2 * poisson)
        for field in (self.lame, self.shear):
            self.engine.communicate_ghosts(field)
        self.means = [float(field.p.mean(dtype=float)) for field in (self.lame, self.shear)]
        self.u, self.b = self.field("u", 3), self.field("b", 3)

    def field(self, name, *components):
        return self.engine.real_space_field(name, components, dtype=np.float32)

    def apply(self, u, force):
        self.engine.communicate_ghosts(u)
        self.operator.apply(u, self.lame, self.shear, force)

    def preconditioner(self, name):
        options = {"element": muGrid.FEMElement.q1, "grid_spacing": [1.0] * 3, "dtype": np.float32}
        if name == "Green":
            reference = {"lambda_ref": self.means[0], "mu_ref": self.means[1]}
            return Preconditioners.make_reference_stiffness_preconditioner(
                self.engine, **reference, **options
            )
        parts = (self.engine, self.operator, self.lame, self.shear, 3)
        return Preconditioners.make_green_jacobi_preconditioner(*parts, **options)

    def solve(self, case, inverse, exact, tolerance):
        """The iterations, the error, and the seconds spent checking."""
        strain, (i, j), report = np.zeros((3, 3)), VOIGT[case], [0, 0.0, 0.0]
        strain[i, j] = strain[j, i] = 1 if i == j else 0.5
        self.operator.apply_macro_rhs(self.lame, self.shear, list(-strain.ravel()), self.b)
        voigt = self.means[0] + 2 * self.means[1] if i == j else self.means[1]
        self.u.p[...] = 0

        def check(iteration, state):
            start, u = time.perf_counter(), state["x"].p.astype(float)
            energy = voigt - (u * self.b.p).sum() / u[0].size - (u * state["r"].p).sum() / u[0].size
            report[:] = iteration, abs(energy / exact - 1), report[2] + time.perf_counter() - start
            if report[1] <= tolerance:
                raise Done

        fields = self.engine.real_space_collection
        try:
            Solvers.conjugate_gradients(
                muGrid.Communicator(), fields, self.b, self.u, self.apply, inverse, callback=check, rtol=1e-6
            )
        except Done:
            self.operator.average_stress(self.u, self.lame, self.shear, list(strain.ravel()))
        return report


def job(young, exact, tolerance, name, patience):
    start, reports = time.perf_counter(), []
    problem = Problem(young, 0.3)
    inverse = problem.preconditioner(name)
    for case in range(6):
        reports.append(problem.solve(case, inverse, exact[case], tolerance))
        seconds = time.perf_counter() - start - sum(report[2] for report in reports)
        if seconds > patience:
            return {"seconds": float("inf")}
    iterations, errors, _ = zip(*reports, strict=True)
    return {"preconditioner": name, "seconds": seconds, "iterations": iterations, "error": max(errors)}


def main(path):
    given, best = np.load(path), {"seconds": float("inf")}
    young = given["young"]
    for name in ["Green", "Green-Jacobi"]:
        tried = job(young, given["exact"], float(given["tolerance"]), name, best["seconds"])
        best = min(best, tried, key=lambda result: result["seconds"])
    problem, times = Problem(young, 0.3), []
    problem.u.p[...] = np.random.default_rng(0).normal(size=problem.u.p.shape)
    for _ in range(5):
        start = time.perf_counter()
        problem.operator.apply(problem.u, problem.lame, problem.shear, problem.b)
        times.append(time.perf_counter() - start)
    print(json.dumps(best | {"operator": min(times)}))


if __name__ == "__main__":
    main(sys.argv[1])
