"""Small Nequix checkpoints with random weights, and what the `nequix` package gives for them.

JAX takes a minute to compile them, so its answers are recorded, with the shapes of the arrays that it saves.
To record them again, in an environment with `nequix`, and with the published files in FOLDER:

    python make_nequix.py FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from ase import Atoms

RECORD = Path(__file__).with_name("nequix_answers.json")
PUBLISHED = ("nequix-oam-1", "nequix-oam-1-pft")
SETTINGS = {
    "atomic_numbers": [14, 8, 12],
    "cutoff": 3.5,
    "radial_basis_size": 5,
    "radial_mlp_size": 7,
    "radial_mlp_layers": 2,
    "mlp_init_scale": 4.0,
    "shift": -1.5,
    "scale": 0.8,
    "avg_n_neighbors": 9.0,
}
ARCHITECTURES = {
    "normed": {  # as the published ones are
        "hidden_irreps": "20x0e + 5x1o + 3x2e + 2x3o",
        "lmax": 3,
        "n_layers": 3,
        "radial_polynomial_p": 6.0,
        "index_weights": False,
        "layer_norm": True,
    },
    "indexed": {  # the package's defaults
        "hidden_irreps": "6x0e + 3x1o",
        "lmax": 2,
        "n_layers": 3,
        "radial_polynomial_p": 2.0,
        "index_weights": True,
        "layer_norm": False,
    },
    "tiny": {
        "hidden_irreps": "4x0e + 2x1o",
        "lmax": 1,
        "n_layers": 2,
        "radial_polynomial_p": 6.0,
        "index_weights": False,
        "layer_norm": True,
    },
}


def structure():
    """A triclinic crystal without symmetry, with one bond of 1.1 A."""
    positions = [(0, 0, 0), (0.6, 0.7, 0.6), (2.2, 0.3, 1.9), (0.4, 2.5, 2.6), (2.6, 2.4, 0.2)]
    return Atoms("SiOMgOO", positions, cell=[(4.1, 0.2, 0), (-0.3, 4.3, 0.4), (0.5, 0, 3.3)], pbc=True)


def recorded(name):
    return json.loads(RECORD.read_text())[name]


def _write(path, settings, shapes):
    rng = np.random.RandomState(0)  # whose stream NumPy never changes
    with open(path, "wb") as file:
        file.write(json.dumps(settings).encode() + b"\n")
        for shape in shapes:
            np.save(file, rng.standard_normal(shape).astype(np.float32))
    return path


def random_nequix(path, name, **changes):
    return _write(path, SETTINGS | ARCHITECTURES[name] | changes, recorded(name)["shapes"])


def _answers(path):
    from nequix.calculator import NequixCalculator

    calculator = NequixCalculator(model_path=path, use_kernel=False)
    calculator.calculate(structure())
    return {key: np.asarray(calculator.results[key]).tolist() for key in ("energy", "forces", "stress")}


def _record(published, scratch):
    import jax
    from nequix.model import Nequix

    record = {name: _answers(published / f"{name}.nqx") for name in PUBLISHED}
    for name, architecture in ARCHITECTURES.items():
        settings = SETTINGS | architecture
        keywords = {key: value for key, value in settings.items() if key != "atomic_numbers"}
        model = Nequix(jax.random.key(0), len(settings["atomic_numbers"]), **keywords)
        shapes = [leaf.shape for leaf in jax.tree.leaves(model)]
        record[name] = {"shapes": shapes} | _answers(_write(scratch / f"{name}.nqx", settings, shapes))
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _record(Path(sys.argv[1]), Path(folder))
