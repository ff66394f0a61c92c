"""The peers' side of md.py. It runs in the peer's own environment, without cellsmith.

python md_peers.py FUNCTION JSON    calls a function below with those arguments, and prints its JSON result

Each gives the seconds for a force call and its step, for each structure of the file, run alone.
"""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import ase.io
from relax_peers import timed, torchsim_model

REPEATS = 3


def turbomace(path, model, steps, timestep_fs, temperature_k):
    """At the fastest of these neighbour skins. Loading the model and building its tables are not timed."""
    import turbomace as tm
    from turbomace.md import MD, NVT, Langevin

    structures = ase.io.read(path, ":")
    elements = sorted(set(structures[0].numbers.tolist()))
    exported = Path(model).with_suffix(".tmace")
    if not exported.exists():
        subprocess.run(
            [Path(sys.executable).with_name("turbomace-export"), model, "-o", exported], check=True
        )
    engine = tm.load(exported, precision="fp32", elements=elements, spline_tol=1e-4)
    seconds = []
    for atoms, count in zip(structures, steps, strict=True):
        times = []
        for skin in ("auto", 0.1):
            dynamics = MD(engine, ensemble=NVT(Langevin()), timestep=timestep_fs, skin=skin, log_interval=100)
            for _ in range(REPEATS):
                options = {"steps": count, "temperature": temperature_k}
                time, (run,) = timed(lambda: dynamics.run([atoms], **options))  # noqa: B023
                assert run.steps == count and not run.failed
                times.append(time / (count + 1))
        seconds.append(min(times))
    return {"version": version("turbomace"), "seconds": seconds}


def torchsim(path, model, steps, timestep_fs, temperature_k):
    """After a first run, in which TorchScript optimizes the model. Stress is not computed."""
    import torch_sim as ts

    network = torchsim_model(model, "cpu")
    network._compute_stress = False
    options = {"integrator": ts.Integrator.nvt_langevin, "temperature": temperature_k}
    options["timestep"] = timestep_fs / 1000
    structures = ase.io.read(path, ":")
    ts.integrate(structures[0], network, n_steps=4, **options)
    seconds = []
    for atoms, count in zip(structures, steps, strict=True):
        time, _ = timed(lambda: ts.integrate(atoms, network, n_steps=count, **options))  # noqa: B023
        seconds.append(time / (count + 1))
    return {"version": version("torch-sim-atomistic"), "seconds": seconds}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
