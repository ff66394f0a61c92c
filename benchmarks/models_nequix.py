"""Nequix's own calculator, for models.py. It runs in an environment with `nequix`, without cellsmith.

python models_nequix.py answers MODEL STRUCTURES OUT.npz    energy, forces and stress of every structure
python models_nequix.py speed MODEL STRUCTURES COUNT        print the seconds of a call on each of the first
"""

import math
import sys
import time

import ase.io
import jraph
import numpy as np
from nequix.calculator import NequixCalculator

REPEATS = 3


class FewShapes(NequixCalculator):
    """JAX compiles for seconds for each size of graph. This pads to a few sizes, which changes no result."""

    def _pad_graph_jax(self, graph, numbers_changed=False):
        edges = 2 ** math.ceil(math.log2(max(graph.n_edge[0], 256)))
        return jraph.pad_with_graphs(graph, n_node=64 * (graph.n_node[0] // 64 + 1), n_edge=edges, n_graph=2)


def answers(model, structures, out):
    calculator = FewShapes(model_path=model, use_kernel=False)
    results = []
    for atoms in ase.io.iread(structures):
        calculator.calculate(atoms)
        results.append(dict(calculator.results))
    names = ("energy", "forces", "stress")
    np.savez(out, **{name: np.concatenate([np.ravel(result[name]) for result in results]) for name in names})


def speed(model, structures, count):
    """The calculator as it is, at its best: the least of some calls, none of which compiles."""
    calculator = NequixCalculator(model_path=model, use_kernel=False)
    total = 0.0
    for atoms in ase.io.read(structures, f":{count}"):
        calculator.calculate(atoms)
        times = []
        for _ in range(REPEATS):
            start = time.process_time()
            calculator.calculate(atoms, system_changes=["positions"])
            times.append(time.process_time() - start)
        total += min(times)
    print(total)


if __name__ == "__main__":
    {"answers": answers, "speed": speed}[sys.argv[1]](*sys.argv[2:])
