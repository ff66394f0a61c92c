"""Rubber and polycrystals, against FANS (`micromamba create -p ENV -c conda-forge fans`), on one thread.

python benchmarks/homogenize_materials.py rubber ENV/bin/FANS sphere32.npy    its B-bar element's values
python benchmarks/homogenize_materials.py polycrystal ENV/bin/FANS [64]       agreement, time and memory
python benchmarks/homogenize_materials.py elements                            the time of hybrid over q1

FANS is timed at the loosest of its tolerances that is as exact as our result with q1: its whole run, less
that of a tiny cell. Our time is that of the whole call. The time of its iterations alone is printed too.
"""

import itertools
import json
import os
import re
import subprocess

import h5py
import numpy as np
import torch
from homogenize import foam
from measuring import check, command, fastest, main, scratch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import cellsmith

COPPER = {"C11": 168.4, "C12": 121.4, "C44": 75.4}
GRAINS = 50
FANS_PAIRS = [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)]
OUR_ORDER = [0, 1, 2, 5, 4, 3]
MANDEL = np.array([1, 1, 1, *[2**0.5] * 3])


def fans(program, labels, model, properties, element, tolerance, cases=6):
    """Its first rows of the Voigt stiffness, the seconds of its run, and those of its iterations."""
    with h5py.File(scratch("cell.h5"), "w") as file:
        file["/cell/ms"] = labels.T.astype(np.uint16)
        file["/cell/ms"].attrs["permute_order"] = "zyx"
    phases = list(range(int(labels.max()) + 1))
    job = {
        "microstructure": {"filepath": str(scratch("cell.h5")), "datasetname": "/cell/ms", "L": [1, 1, 1]},
        "problem_type": "mechanical",
        "strain_type": "small",
        "materials": [{"phases": phases, "matmodel": model, "material_properties": properties}],
        "FE_type": element,
        "method": "cg",
        "error_parameters": {"measure": "L2", "type": "relative", "tolerance": tolerance},
        "n_it": 5000,
        "macroscale_loading": np.eye(6)[OUR_ORDER][:cases, None].tolist(),
        "results": ["stress_average"],
    }
    scratch("job.json").write_text(json.dumps(job))
    scratch("out.h5").unlink(missing_ok=True)
    call = [program, scratch("job.json"), scratch("out.h5")]
    alone = os.environ | {"OMP_NUM_THREADS": "1", "OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}
    run, done = fastest(
        lambda: subprocess.run(call, env=alone, capture_output=True, text=True, check=True), 1
    )
    with h5py.File(scratch("out.h5")) as file:
        found = []
        file.visit(found.append)
        stresses = np.array([file[name][...].ravel() for name in found if name.endswith("stress_average")])
    iterating = sum(map(float, re.findall(r"Total Time \.+ +([\d.]+) sec", done.stdout)))
    return stresses[:, OUR_ORDER] / np.outer(MANDEL[:cases], MANDEL), run, iterating


def rubber(program, path):
    labels = np.load(path)
    for poisson in (0.49, 0.499, 0.4995, 0.4999):
        young = np.array([3.0, 3000.0])
        ratios = np.array([poisson, 0.2])
        bulk = young / (3 - 6 * ratios)
        moduli = {"bulk_modulus": bulk.tolist(), "shear_modulus": (young / (2 + 2 * ratios)).tolist()}
        theirs, *_ = fans(program, labels, "LinearElasticIsotropic", moduli, "BBAR", 1e-6, cases=1)
        result = cellsmith.homogenize(labels, {i: {"E": young[i], "nu": ratios[i]} for i in (0, 1)})
        shears = [(tensor[0, 0] - tensor[0, 1]) / 2 for tensor in (result.tensor, theirs)]
        print(f"nu = {poisson}: (C11 - C12) / 2 is {shears[0]:.4f}, and by FANS {shears[1]:.4f}")
        check("difference", abs(shears[0] / shears[1] - 1), most=0.03)
        check("most iterations of a case", result.iterations.max(), most=100)


def voronoi(n, grains):
    """Periodic grains, and their random orientations."""
    random = np.random.default_rng(0)
    centres = (np.indices((n, n, n)).reshape(3, -1).T + 0.5) / n
    labels = KDTree(random.random((grains, 3)), boxsize=1).query(centres)[1].reshape(n, n, n)
    return labels.astype(np.uint16), Rotation.random(grains, random)


def mandel_copper(turns):
    """For FANS, from the fourth-order tensor, so that none of our rotations is used."""
    eye = np.eye(3)
    both = np.einsum("ik,jl", eye, eye) + np.einsum("il,jk", eye, eye)
    c11, c12, c44 = COPPER.values()
    axes = turns.as_matrix()
    cubic = np.einsum("gia,gja,gka,gla->gijkl", axes, axes, axes, axes)
    tensors = c12 * np.einsum("ij,kl", eye, eye) + c44 * both + (c11 - c12 - 2 * c44) * cubic
    return {
        f"C_{i + 1}{j + 1}": (MANDEL[i] * MANDEL[j] * tensors[:, *FANS_PAIRS[i], *FANS_PAIRS[j]]).tolist()
        for i, j in itertools.combinations_with_replacement(range(6), 2)
    }


def copper(turns):
    return {grain: COPPER | {"euler": e} for grain, e in enumerate(turns.as_euler("ZXZ", degrees=True))}


def peak_bytes(n):
    """Of the command."""
    labels, turns = voronoi(n, GRAINS)
    np.save(scratch("grains.npy"), labels)
    constants = ",".join(f"{name}={value}" for name, value in COPPER.items())
    phases = [f"--phase={g}:{constants},euler={p['euler'].tolist()}" for g, p in copper(turns).items()]
    output = ("-o", scratch("result.json"), "--overwrite")
    return command("homogenize", scratch("grains.npy"), *phases, *output)["peak"] * 2**20


def polycrystal(program, size="64"):
    labels, turns = voronoi(int(size), GRAINS)
    phases = copper(turns)
    exact = cellsmith.homogenize(labels, phases, element="q1", tolerance=1e-9, precision="double").tensor
    plain = cellsmith.homogenize(labels, phases, element="q1").tensor
    our_error = abs(plain - exact).max() / exact.max()
    material = ("LinearElasticTriclinic", mandel_copper(turns), "HEX8")
    _, starting, _ = fans(program, np.arange(64).reshape(4, 4, 4) % GRAINS, *material, 0.1)
    for tolerance in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4):
        theirs, run, iterating = fans(program, labels, *material, tolerance)
        error = abs((theirs + theirs.T) / 2 - exact).max() / exact.max()
        print(f"FANS at {tolerance:g}: {run - starting:.2f} s ({iterating:.2f} iterating), error {error:.1e}")
        if error <= our_error:
            break
    check("difference from FANS, with q1", abs(plain - theirs).max() / exact.max(), most=1e-3)
    seconds, result = fastest(lambda: cellsmith.homogenize(labels, phases))
    print(f"ours: {seconds:.3f} s, with {result.iterations.sum()} iterations, error {our_error:.1e}")
    check("speed over FANS", (run - starting) / seconds, least=10)
    small, large = 32, 128
    peak_bytes(small)  # which compiles
    check("bytes a voxel", (peak_bytes(large) - peak_bytes(small)) / (large**3 - small**3), most=250)


def elements():
    cell = foam(96, 0.5)
    cells = {
        "porous": (cell, ["0:void", "1:E=1,nu=0.3"]),
        "two phases": (cell, ["0:E=1,nu=0.35", "1:E=20,nu=0.2"]),
        "three phases": (cell + np.roll(cell, 48, 0), ["0:E=1,nu=0.35", "1:E=20,nu=0.2", "2:E=5,nu=0.3"]),
    }
    for name, (labels, phases) in cells.items():
        seconds = {}
        for element in ("q1", "hybrid"):
            seconds[element], result = fastest(
                lambda x=labels, p=phases, e=element: cellsmith.homogenize(x, p, element=e)
            )
            print(f"{name}, {element}: {seconds[element]:.3f} s, {result.iterations.sum()} iterations")
        check(f"{name}: hybrid over q1", seconds["hybrid"] / seconds["q1"], most=1.15)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main([rubber, polycrystal, elements], __doc__)
