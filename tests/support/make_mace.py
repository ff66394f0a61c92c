"""Builds MACE checkpoints with the published architectures and random weights. Needs mace-torch.

    python make_mace.py FOLDER CHANNELS ELEMENTS STRUCTURES ARCHITECTURE...

Writes ARCHITECTURE.model, and in ARCHITECTURE.npz what mace-torch gives in float64 for the structures, unless
STRUCTURES is "-". ELEMENTS is "all", or atomic numbers joined by commas.
"""

import os
import sys
import zlib
from pathlib import Path

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # e3nn 0.4 loads its own constants with torch.load

import ase.io
import numpy as np
import torch
from e3nn import o3
from mace import data, modules
from mace.tools import AtomicNumberTable, torch_geometric

PLAIN, RESIDUAL = "RealAgnosticInteractionBlock", "RealAgnosticResidualInteractionBlock"
DENSITY = ("RealAgnosticDensityInteractionBlock", "RealAgnosticDensityResidualInteractionBlock")
NONLINEAR = "RealAgnosticResidualNonLinearInteractionBlock"
AGNESI = {"distance_transform": "Agnesi", "pair_repulsion": True}
# blocks, hidden L, cutoff, Bessel functions, further arguments
ARCHITECTURES = {
    "mp-0-small": ((RESIDUAL, RESIDUAL), 0, 6.0, 10, {}),
    "mp-0-medium": ((RESIDUAL, RESIDUAL), 1, 6.0, 10, {}),
    "mp-0-large": ((RESIDUAL, RESIDUAL), 2, 4.5, 10, {}),
    "mp-0b-small": ((PLAIN, RESIDUAL), 0, 6.0, 8, AGNESI),
    "mp-0b2-large": (DENSITY, 2, 5.0, 8, AGNESI),
    "mpa-0": (DENSITY, 1, 6.0, 10, AGNESI),
    "heads": (DENSITY, 0, 6.0, 10, AGNESI | {"heads": ["pbe", "r2scan", "spice"]}),
    "off23": ((PLAIN, RESIDUAL), 1, 5.0, 8, {}),
    "unscaled": ((PLAIN, RESIDUAL), 1, 4.0, 8, {"num_interactions": 3, "max_ell": 2, "correlation": 2}),
    "late-cutoff": (DENSITY, 0, 5.0, 8, AGNESI | {"apply_cutoff": False, "use_agnostic_product": True}),
    "attention": ((PLAIN, "RealAgnosticAttResidualInteractionBlock"), 0, 4.0, 8, {"max_ell": 1}),
    "mh-1": ((NONLINEAR, NONLINEAR), 0, 4.0, 8, {"max_ell": 1}),
    "gaussian": ((PLAIN, RESIDUAL), 0, 4.0, 8, {"max_ell": 1, "radial_type": "gaussian"}),
}


def build(name, channels, numbers):
    (first, other), hidden, cutoff, bessels, extra = ARCHITECTURES[name]
    torch.manual_seed(zlib.crc32(name.encode()))
    heads = len(extra.get("heads", [0]))
    options = {
        "r_max": cutoff,
        "num_bessel": bessels,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "interaction_cls_first": modules.interaction_classes[first],
        "interaction_cls": modules.interaction_classes[other],
        "num_interactions": 2,
        "num_elements": len(numbers),
        "hidden_irreps": o3.Irreps([(channels, (l, (-1) ** l)) for l in range(hidden + 1)]),
        "MLP_irreps": o3.Irreps("16x0e"),
        "atomic_energies": torch.randn(heads, len(numbers)).squeeze(0).numpy(),
        "avg_num_neighbors": 20.0,
        "atomic_numbers": numbers,
        "correlation": 3,
        "gate": torch.nn.functional.silu,
        "radial_MLP": [64, 64, 64],
    } | extra
    if name == "unscaled":
        model = modules.MACE(**options)
    else:
        scale, shift = ((0.5 + torch.rand(heads)).squeeze(0).tolist() for _ in range(2))
        model = modules.ScaleShiftMACE(atomic_inter_scale=scale, atomic_inter_shift=shift, **options)
    # Every term must count: e3nn divides element-wise weights by the root of the number of elements.
    for key, weights in model.named_parameters():
        size = (
            0.3
            if "contractions" in key
            else len(numbers) ** 0.5
            if "skip" in key or "embedding" in key
            else 1
        )
        weights.data.normal_(std=size)
    for frequencies in model.radial_embedding.bessel_fn.buffers():
        if frequencies.ndim:
            frequencies *= 1 + 0.05 * torch.randn(bessels)
    return model


def predict(model, structures, numbers, head):
    table, results = AtomicNumberTable(numbers), []
    for atoms in structures:
        graph = data.AtomicData.from_config(data.config_from_atoms(atoms), table, float(model.r_max))
        batch = torch_geometric.Batch.from_data_list([graph]).to_dict() | {"head": torch.tensor([head])}
        out = model(batch, compute_stress=True)
        results.append([out[key].detach().numpy().reshape(-1) for key in ("energy", "forces", "stress")])
    return [np.concatenate(column) for column in zip(*results, strict=True)]


if __name__ == "__main__":
    folder, channels, elements, structures, *names = sys.argv[1:]
    numbers = [*range(1, 84), *range(89, 95)] if elements == "all" else [int(z) for z in elements.split(",")]
    torch.set_default_dtype(torch.float64)
    for name in names:
        model = build(name, int(channels), numbers)
        torch.save(model, Path(folder) / f"{name}.model")
        if structures != "-":
            energy, forces, stress = predict(
                model, ase.io.read(structures, ":"), numbers, head=int(name == "heads")
            )
            np.savez(Path(folder) / f"{name}.npz", energy=energy, forces=forces, stress=stress)
