"""The stated grid error and `refine`, on shapes whose tensors are known. docs/grid-error.md has the results.

python benchmarks/grid_error.py cover [SEED]  how often the stated error covers the true one, on random cells
python benchmarks/grid_error.py gyroid        a gyroid from a 0/1 image at 32^3, and from fractions at 64^3

The estimate for `refine` was fitted with seed 1, and nothing with any other. A shape is a field that is
negative in label 1. Its true tensor is extrapolated from its fractions on two much finer grids.
"""

from functools import reduce

import numpy as np
from measuring import check, main

import cellsmith
from cellsmith.voxels.accuracy import relative_size
from cellsmith.voxels.geometry.lattices import FIELDS
from cellsmith.voxels.geometry.levels import block_means, level_for_volume, solid_fractions

REFERENCE_GRIDS = {2: 384, 3: 64}  # and twice that
COARSE_GRIDS = {2: (24, 64), 3: (20, 32)}
TOLERANCE = 1e-4


def sampled(shape, dimension, count):
    places = np.ix_(*[(np.arange(count, dtype="f4") + 0.5) / count] * dimension)
    return np.broadcast_to(shape(*places), (count,) * dimension).astype("f4")


def turned(rng, dimension):
    """Offsets from a random point, along random axes."""
    centre = rng.random(dimension, "f4")
    axes = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0].astype("f4")

    def offsets(places):
        wrapped = [(place - middle + 0.5) % 1 - 0.5 for place, middle in zip(places, centre, strict=True)]
        return [sum(weight * offset for weight, offset in zip(axis, wrapped, strict=True)) for axis in axes]

    return offsets


def ellipsoids(rng, dimension):
    parts = [(turned(rng, dimension), rng.uniform(0.1, 0.3, dimension).tolist()) for _ in range(3)]

    def one(offsets, radii):
        return np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True))) - 1

    return lambda *places: reduce(np.minimum, [one(offsets(places), radii) for offsets, radii in parts])


def block(rng, dimension):
    offsets = turned(rng, dimension)
    half = rng.uniform(0.18, 0.27)
    return lambda *places: reduce(np.maximum, map(abs, offsets(places))) - half


def waves(rng, dimension):
    numbers = rng.integers(-2, 3, (7, dimension)).tolist()
    shifts = rng.random(len(numbers)).tolist()

    def wave(places, number, shift):
        return np.cos(2 * np.pi * (sum(n * place for n, place in zip(number, places, strict=True)) + shift))

    pairs = [(number, shift) for number, shift in zip(numbers, shifts, strict=True) if any(number)]
    return lambda *places: sum(wave(places, *pair) for pair in pairs) + 1


def lattice(rng, dimension):
    """Its pores are label 1. It is shifted off the grid's planes."""
    field = FIELDS[rng.choice(list(FIELDS))]
    shift = rng.random(dimension).tolist()
    level = level_for_volume(sampled(field, 3, 48), rng.uniform(0.25, 0.5))

    def shape(*places):
        moved = [(place + step) % 1 for place, step in zip(places, shift, strict=True)]
        return level - field(*moved)

    return shape


def random_phases(rng, porous):
    """Label 0 is the matrix."""
    contrast = 0 if porous else float(rng.choice([0.03, 0.2, 3, 10, 100]))
    if rng.random() < 0.35:
        return {0: {"k": 1}, 1: {"k": contrast}}
    matrix, inclusion = rng.uniform(0.15, 0.42, 2).round(2).tolist()
    return {0: {"E": 1, "nu": matrix}, 1: {"E": contrast, "nu": inclusion}}


def solve(cell, phases, **options):
    return cellsmith.homogenize(cell, phases, boundary="periodic", tolerance=TOLERANCE, **options)


def true_tensor(shape, dimension, phases, level=0):
    """Fractions converge at second order beside void, and at first between solids."""
    count = REFERENCE_GRIDS[dimension]
    fractions = solid_fractions(sampled(shape, dimension, 2 * count), level)
    coarse = solve({1: block_means(fractions, [count] * dimension)}, phases)
    fine = solve({1: fractions}, phases)
    has_void = any(material.void for material in fine.phases.values())
    return fine.tensor + (fine.tensor - coarse.tensor) / (3 if has_void else 1)


def error(result, tensor):
    return relative_size(result.tensor - tensor, tensor, result.physics)


def cover(seed="2"):
    rng = np.random.default_rng(int(seed))
    kinds = [(kind, 2) for kind in (ellipsoids, block, waves) * 4]
    kinds += [(kind, 3) for kind in (ellipsoids, block, waves, lattice, lattice, lattice) * 2]
    rows = []
    print("In %, true and then stated: the default, and refine=2")
    for kind, dimension in kinds:
        shape = kind(rng, dimension)
        phases = random_phases(rng, porous=rng.random() < (0.8 if kind is lattice else 0.4))
        count = int(rng.integers(*COARSE_GRIDS[dimension], endpoint=True))
        tensor = true_tensor(shape, dimension, phases)
        results = [solve(sampled(shape, dimension, count) < 0, phases, refine=refine) for refine in (1, 2)]
        rows.append([(error(result, tensor), result.grid_error) for result in results])
        figures = " ".join(f"{100 * value:6.2f}" for value in np.ravel(rows[-1]))
        print(f"{figures}  {kind.__name__} {count}^{dimension} {phases[1]}", flush=True)
    (true, stated), (refined_true, refined_stated) = np.transpose(rows, (1, 2, 0))
    print(f"Median true error: {np.median(true):.2%}, and refined {np.median(refined_true):.2%}")
    print(f"Refined: covered {np.count_nonzero(refined_stated >= refined_true)} of {len(rows)},", end=" ")
    print(f"median stated over median true {np.median(refined_stated) / np.median(refined_true):.2f}")
    check(f"share of {len(rows)} cells whose error is covered", np.mean(stated >= true), least=18 / 20)
    check("median stated over median true", np.median(stated) / np.median(true), most=4)


def gyroid():
    phases = {0: "void", 1: "E=1,nu=0.3"}
    image = sampled(FIELDS["gyroid"], 3, 32) < 0.45
    volume = float(image.mean())
    level = level_for_volume(sampled(FIELDS["gyroid"], 3, 2 * REFERENCE_GRIDS[3]), volume)
    smooth = true_tensor(FIELDS["gyroid"], 3, phases, level)
    splits = [solve(np.kron(image, np.ones((n, n, n), bool)), phases).tensor for n in (2, 4, 8)]
    fall = np.trace(splits[0] - splits[1]) / np.trace(splits[1] - splits[2])
    staircase = splits[2] + (splits[2] - splits[1]) / (fall - 1)
    plain = solve(image, phases)
    print(f"Volume {volume:.2%}. One grid: stated {plain.grid_error:.1%}, true {error(plain, smooth):.1%};")
    print(f"from the staircase {error(plain, staircase):.1%}")
    check("refine=2 from the smooth shape, %", 100 * error(solve(image, phases, refine=2), smooth), most=1.5)
    sharp = solve(image, phases, refine=2, sharp=True)
    check("refine=2 and sharp from the staircase, %", 100 * error(sharp, staircase), most=0.5)
    errors = [
        error(solve(cellsmith.voxelize("gyroid", grid=n, volume=volume), phases), smooth)
        for n in (16, 32, 64)
    ]
    print("Fractions at 16, 32 and 64:", ", ".join(f"{value:.2%}" for value in errors))
    check("fractions at 64^3, %", 100 * errors[-1], most=1)


if __name__ == "__main__":
    main([cover, gyroid], __doc__)
