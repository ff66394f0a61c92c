"""The peer's side of `design.py peer`: the seconds of one Green-Jacobi CG iteration of muGrid, in float32."""

import sys
import time

import muGrid
import numpy as np
from homogenize_mugrid import Problem
from muGrid import Solvers

problem = Problem(np.load(sys.argv[1]), 0.3)
problem.operator.apply_macro_rhs(problem.lame, problem.shear, [-1.0] + [0.0] * 8, problem.b)
inverse, fields, moments = problem.preconditioner("Green-Jacobi"), problem.engine.real_space_collection, []
Solvers.conjugate_gradients(
    muGrid.Communicator(), fields, problem.b, problem.u, problem.apply, inverse, rtol=1e-4,
    callback=lambda *_: moments.append(time.perf_counter()),
)  # fmt: skip
print(np.median(np.diff(moments)))
