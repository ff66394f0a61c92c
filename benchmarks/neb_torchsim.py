"""TorchSim's side of neb.py. It runs in its own environment, without cellsmith."""

import json
import sys
import time
from importlib.metadata import version

import ase.io
from relax_peers import torchsim_model
from torch_sim.workflows.neb import run_neb

MOST_STEPS = 200


def torchsim(path, images, fmax):
    """All bands in one batch, with FIRE, which is the better of the two optimizers that it takes."""
    structures = ase.io.read(path, ":")
    network = torchsim_model("sevennet-0", "cpu")
    evaluated = []
    network.register_forward_hook(lambda _, __, out: evaluated.append(len(out["energy"])))
    options = {"n_images": images, "climb": True, "fmax": fmax}
    run_neb(structures[0], structures[1], network, max_steps=1, **options)  # compiles
    evaluated.clear()
    began = time.process_time()
    state = run_neb(structures[::2], structures[1::2], network, max_steps=MOST_STEPS, **options)
    seconds = time.process_time() - began
    energies = state.energy.view(-1, images + 2)
    return {
        "version": version("torch-sim-atomistic"),
        "seconds": seconds,
        "calls": sum(evaluated),
        "barriers": (energies.max(dim=1).values - energies[:, 0]).tolist(),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
