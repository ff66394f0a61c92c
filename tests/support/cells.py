"""Random images of many kinds: periodic cells, and scans, which are cut from something larger."""

import numpy as np
from scipy import ndimage
from scipy.linalg import null_space
from scipy.spatial import KDTree


def blobs(random, shape, size=None, solid=None):
    noise = ndimage.gaussian_filter(random.normal(size=shape), size or random.uniform(1, 4), mode="wrap")
    return (noise < np.quantile(noise, solid or random.uniform(0.2, 0.8))).astype("u1")


def cropped_blobs(random, shape, size=None, solid=None):
    return blobs(random, np.add(shape, 16), size, solid)[tuple(map(slice, shape))]


def _centres(shape):
    return np.moveaxis(np.indices(shape), 0, -1) + 0.5


def inclusions(random, shape, count, norm=2, place="wrapped"):
    """Balls, or cubes for an infinite `norm`: "wrapped" around, "cut" by the faces, or "touching" one."""
    image = np.zeros(shape, "u1")
    lengths = np.array(shape)
    for _ in range(count):
        radius = lengths.min() * random.uniform(0.08, 0.25)
        centre = random.uniform(0, lengths)
        if place == "touching":
            centre = centre.clip(radius, lengths - radius)
            axis = random.integers(len(shape))
            centre[axis] = random.choice([radius, lengths[axis] - radius])
        arms = _centres(shape) - centre
        if place == "wrapped":
            arms = (arms + lengths / 2) % lengths - lengths / 2
        image[np.linalg.norm(arms, norm, -1) < radius] = 1
    return image


def grains(random, shape, periodic):
    seeds = random.uniform(0, shape, (random.integers(10, 50), len(shape)))
    return KDTree(seeds, boxsize=shape if periodic else None).query(_centres(shape))[1]


def layers(random, shape, waves):
    """With so many `waves` along each axis of the cell."""
    return ((_centres(shape) / shape @ waves + random.random()) % 1 < random.uniform(0.2, 0.8)).astype("u1")


def dome(random, shape):
    """Half a ball, which stands on a face."""
    foot = np.array([0, *shape[1:]]) / 2
    return (np.linalg.norm(_centres(shape) - foot, axis=-1) < min(shape) * random.uniform(0.2, 0.45)) * 1


def symmetric(random, shape):
    half = blobs(random, np.array(shape) // 2)
    return np.pad(half, [(0, count) for count in half.shape], "symmetric")


def blocks(random, shape):
    return np.kron(random.integers(2, size=random.integers(2, 7, len(shape))), np.ones([4] * len(shape), int))


def fibres(random, count, direction, radius=2.5, share=0.3):
    """A crop of parallel ones, `count` voxels wide."""
    across = (_centres([count] * len(direction)) - count / 2) @ null_space([direction])
    image = np.zeros(across.shape[:-1], bool)
    while image.mean() < share:
        image |= np.linalg.norm(across - random.uniform(-count, count, across.shape[-1]), axis=-1) < radius
    return image.astype("u1")


PERIODIC_CELLS = {
    "blobs": blobs,
    "noise": lambda random, shape: random.integers(3, size=random.integers(1, 12, len(shape))),
    "balls": lambda random, shape: inclusions(random, shape, random.integers(1, 12)),
    "cubes": lambda random, shape: inclusions(random, shape, random.integers(1, 8), np.inf),
    "touching balls": lambda random, shape: inclusions(random, shape, random.integers(1, 5), 2, "touching"),
    "touching cubes": lambda random, shape: inclusions(
        random, shape, random.integers(1, 4), np.inf, "touching"
    ),
    "grains": lambda random, shape: grains(random, shape, periodic=True),
    "layers": lambda random, shape: layers(random, shape, random.integers(-2, 3, len(shape))),
    "dome": dome,
    "symmetric": symmetric,
    "blocks": blocks,
}
SCANS = {
    "blobs": cropped_blobs,
    "balls": lambda random, shape: inclusions(random, shape, 30, 2, "cut"),
    "grains": lambda random, shape: grains(random, shape, periodic=False),
    "fibres": lambda random, shape: fibres(random, min(shape), random.normal(size=len(shape))),
}
