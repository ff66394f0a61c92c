"""The peers' side of relax.py and relax_mace.py. It runs in the peer's own environment, without cellsmith.

python relax_peers.py FUNCTION JSON    calls a function below with those arguments, and prints its JSON result
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # e3nn 0.4 loads its own constants with torch.load

import ase.io
import numpy as np
import torch


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def torchsim_model(model, device):
    if model == "sevennet-0":
        from sevenn.torchsim import SevenNetModel

        return SevenNetModel("7net-0", device=device, dtype=torch.float32)
    from torch_sim.models.mace import MaceModel

    return MaceModel(torch.load(model, weights_only=False).float(), torch.device(device), torch.float32)


def torchsim(path, model, device, optimizers, fmax, steps):
    """Relax with the Frechet filter, at the batch size where a force call is cheapest."""
    import torch_sim as ts

    structures, network = ase.io.read(path, ":"), torchsim_model(model, device)
    atoms = np.cumsum([len(a) for a in structures])

    def cost(size):
        """Of the same first structures, in batches of about `size` atoms."""
        batches = itertools.groupby(range(np.searchsorted(atoms, sizes[-1])), lambda n: atoms[n] // size)
        groups = [[structures[n] for n in batch] for _, batch in batches]
        states = [ts.initialize_state(group, network.device, network.dtype) for group in groups]
        return min(timed(lambda: [network(s)["energy"].cpu() for s in states])[0] for _ in range(2))

    sizes = (20, 40, 80, 160) if device == "cpu" else (500, 2000, 8000)
    size = max(min(sizes, key=cost), *map(len, structures))
    converged, runs = ts.generate_force_convergence_fn(fmax, include_cell_forces=True), {}
    evaluated, listing = [], []
    neighbours = network.neighbor_list_fn

    def timed_list(*args, **options):
        if device != "cpu":
            torch.cuda.synchronize()
        seconds, result = timed(partial(neighbours, *args, **options))
        listing.append(seconds)
        return result

    network.neighbor_list_fn = timed_list
    network.register_forward_hook(lambda _, __, out: evaluated.append(len(out["forces"])))
    for name in optimizers:
        options = {"optimizer": ts.Optimizer[name], "cell_filter": ts.CellFilter.frechet, "max_steps": steps}
        batcher = ts.InFlightAutoBatcher(network, memory_scales_with="n_atoms", max_memory_scaler=size)
        options |= {"convergence_fn": converged, "steps_between_swaps": 1, "autobatcher": batcher}
        ts.optimize(structures[:3], network, **options | {"max_steps": 3, "autobatcher": False})  # compiles
        evaluated.clear()
        listing.clear()
        seconds, state = timed(lambda options=options: ts.optimize(structures, network, **options))
        runs[name] = {"seconds": seconds, "energies": state.energy.tolist(), "atom_calls": sum(evaluated)}
        runs[name]["list_seconds"] = sum(listing)
        runs[name]["converged"] = int(converged(state, state.energy).sum())
    return {"version": version("torch-sim-atomistic"), "batch": size, "runs": runs}


def best_call(variants, structures, sizes):
    """The fastest of {name: function from structures to forces}, at the best of these batch sizes.

    Each batch is repeated at once, as in a relaxation, so that set-up for its elements is not counted.
    """
    runs = []
    for (name, compute), size in itertools.product(
        variants.items(), {min(s, len(structures)) for s in sizes}
    ):
        runs.append(run := {"seconds": 0, "how": f"{name}, batches of {size}", "forces": []})
        for batch in (structures[n : n + size] for n in range(0, len(structures), size)):
            calls = []
            for _ in range(3):
                for atoms in batch:  # so that no result is cached
                    atoms.positions += 1e-3
                calls.append(timed(partial(compute, batch)))
            run["seconds"] += min(seconds for seconds, _ in calls)
            run["forces"] += calls[-1][1].tolist()
    return min(runs, key=lambda run: run["seconds"])


def turbomace(path, model, radials):
    """`radials` holds "exact", or tolerances of spline tables. Building the tables is not timed."""
    import turbomace as tm

    structures, variants = ase.io.read(path, ":"), {}
    elements = sorted({int(z) for atoms in structures for z in atoms.numbers})
    if not (exported := Path(model).with_suffix(".tmace")).exists():  # this takes minutes, so it is kept
        export = [Path(sys.executable).with_name("turbomace-export"), model, "-o", exported]
        subprocess.run(export, check=True, capture_output=True)
    for radial in radials:
        how = {"radial": "exact"} if radial == "exact" else {"spline_tol": radial, "spline_mem_budget": 2**33}
        engine = tm.load(exported, precision="fp32", elements=elements, **how)
        name = "no tables" if radial == "exact" else f"tables to {radial:.0e}"
        variants[name] = lambda batch, engine=engine: engine.compute(batch)["forces"]
    return best_call(variants, structures, (1, 10, 100)) | {"version": version("turbomace")}


def turbomace_d3(path):
    """PBE with its defaults. Each structure keeps its context, and with it the lists of pairs."""
    import turbomace as tm

    dispersion = tm.Dispersion(method="pbe")
    contexts = {}

    def compute(batch):
        (atoms,) = batch
        if id(atoms) not in contexts:
            contexts[id(atoms)] = dispersion.create_context(atoms.numbers, "cpu")
        positions = np.ascontiguousarray(atoms.positions)
        outputs = np.zeros(1), np.zeros((len(atoms), 3)), np.zeros((3, 3))
        addresses = [output.ctypes.data for output in outputs]
        geometry = positions.ctypes.data, atoms.cell.array, atoms.pbc.tolist()
        contexts[id(atoms)].compute_ptr(*geometry, *addresses, 0, 0, 0, True)
        return outputs[1]

    return best_call({"direct sum": compute}, ase.io.read(path, ":"), [1]) | {"version": version("turbomace")}


def symmetrix(path, model):
    from symmetrix import Symmetrix

    structures = ase.io.read(path, ":")
    elements = sorted({str(z) for atoms in structures for z in atoms.numbers}, key=int)
    with tempfile.TemporaryDirectory() as folder:
        export = [Path(sys.executable).with_name("symmetrix_extract_mace"), "-m", model, "-Z", *elements]
        subprocess.run([*export, "-o", f"{folder}/m.json"], check=True, capture_output=True)
        engine = Symmetrix(f"{folder}/m.json", dtype="float32", execution_profile="speed")

    def compute(batch):
        engine.calculate(batch[0], ["energy", "forces", "stress"])
        return engine.results["forces"]

    return best_call({"speed profile": compute}, structures, [1]) | {"version": version("symmetrix-xl")}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
