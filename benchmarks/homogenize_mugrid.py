"""The peer's side of `homogenize.py peer`. It runs in an environment with `mugrid`, and prints JSON.

For each tolerance, a load case is timed up to the first iteration whose C_ii is that near the exact value,
which no real stopping rule could know. The time of that check is not counted.
"""

import json
import sys
import time
from contextlib import suppress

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

    def solve(self, case, inverse, exact, tolerances):
        """The seconds and iterations [tolerance, 2] that it takes."""
        start, history = time.perf_counter(), []
        strain, (i, j) = np.zeros((3, 3)), VOIGT[case]
        strain[i, j] = strain[j, i] = 1 if i == j else 0.5
        self.operator.apply_macro_rhs(self.lame, self.shear, list(-strain.ravel()), self.b)
        voigt = self.means[0] + 2 * self.means[1] if i == j else self.means[1]
        self.u.p[...] = 0

        def check(iteration, state):
            nonlocal start
            now, u = time.perf_counter(), state["x"].p.astype(float)
            energy = voigt - (u * self.b.p).sum() / u[0].size - (u * state["r"].p).sum() / u[0].size
            history.append((now - start, iteration, abs(energy / exact - 1)))
            start += time.perf_counter() - now
            if history[-1][2] <= min(tolerances):
                raise Done

        fields = self.engine.real_space_collection
        with suppress(Done):
            Solvers.conjugate_gradients(
                muGrid.Communicator(), fields, self.b, self.u, self.apply, inverse, callback=check, rtol=1e-6
            )
        self.operator.average_stress(self.u, self.lame, self.shear, list(strain.ravel()))
        ending = [time.perf_counter() - start - history[-1][0], 0]
        return np.add([next(row[:2] for row in history if row[2] <= t) for t in tolerances], ending)


def job(young, exact, tolerances, name, patience):
    """It gives up once it is behind the `patience` of every tolerance."""
    start = time.perf_counter()
    problem = Problem(young, 0.3)
    inverse = problem.preconditioner(name)
    costs = np.array([[time.perf_counter() - start, 0]] * len(tolerances))
    for case in range(6):
        costs += problem.solve(case, inverse, exact[case], tolerances)
        if (costs[:, 0] > patience).all():
            break
    return [(seconds, int(iterations), name) for seconds, iterations in costs.tolist()]


def main(path):
    given = np.load(path)
    young, exact, tolerances = given["young"], given["exact"], given["tolerances"]
    green = job(young, exact, tolerances, "Green", np.inf)
    jacobi = job(young, exact, tolerances, "Green-Jacobi", [seconds for seconds, *_ in green])
    problem, times = Problem(young, 0.3), []
    problem.u.p[...] = np.random.default_rng(0).normal(size=problem.u.p.shape)
    for _ in range(5):
        start = time.perf_counter()
        problem.operator.apply(problem.u, problem.lame, problem.shear, problem.b)
        times.append(time.perf_counter() - start)
    print(json.dumps({"jobs": list(map(min, green, jacobi)), "operator": min(times)}))


if __name__ == "__main__":
    main(sys.argv[1])
