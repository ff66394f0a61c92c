"""What e3nn leaves implicit in its weights: their order and normalization. Also the radial bases."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cellsmith.core.errors import InputError
from cellsmith.potentials.engine.network import Activation, Irrep, Matrices

Irreps = list[tuple[int, Irrep]]  # channels and irrep of each block
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "ssp": lambda x: torch.nn.functional.softplus(x) - math.log(2),
}
# They scale to a unit second moment. e3nn estimates that from a seeded sample, and weights assume its error.
GAINS = {"silu": 1.6791767923989418, "tanh": 1.5937334472592695, "ssp": 1.878204668541552}


class Unsupported(InputError):
    def __init__(self, part: str) -> None:
        super().__init__(
            f"the fused engine does not support {part}. "
            "To run this model, pass its own ASE calculator to cellsmith.relax in Python"
        )


class Product(NamedTuple):
    """Of a block of features with a harmonic."""

    channels: int
    source: Irrep
    degree: int
    target: Irrep


def parse(text: str) -> Irreps:
    blocks = re.findall(r"(?:(\d+)x)?(\d+)([eo])", text)
    return [(int(n or 1), (int(l), 1 if parity == "e" else -1)) for n, l, parity in blocks]


def products(irreps: Irreps, harmonics: list[Irrep]) -> Iterator[Product]:
    for n, (l1, p1) in irreps:
        for l2, p2 in harmonics:
            for l3 in range(abs(l1 - l2), l1 + l2 + 1):
                yield Product(n, (l1, p1), l2, (l3, p1 * p2))


def channels(irreps: Irreps) -> dict[Irrep, int]:
    totals: dict[Irrep, int] = {}
    for count, irrep in irreps:
        totals[irrep] = totals.get(irrep, 0) + count
    return totals


def linear(weights: Tensor, sources: Irreps, targets: Irreps, elements: int = 1) -> Matrices:
    """An `o3.Linear`, or with `elements` a fully connected product with their one-hot vector."""
    depth = channels(sources)
    width = channels(targets)
    shapes = [(n, elements, m) for n, a in sources for m, b in targets if a == b]
    if weights.numel() != sum(map(math.prod, shapes)):
        raise Unsupported(f"a linear layer of {weights.numel()} weights between its declared features")
    parts = iter(weights.double().flatten().split([math.prod(shape) for shape in shapes]))
    rows: dict[Irrep, list[Tensor]] = {}
    for n, irrep in sources:
        if irrep in width:
            row = [next(parts).reshape(n, elements, m) for m, other in targets if other == irrep]
            rows.setdefault(irrep, []).append(torch.cat(row, dim=2))
    return {i: torch.cat(row).transpose(0, 1) / math.sqrt(depth[i] * elements) for i, row in rows.items()}


def coupling(l1: int, l2: int, l3: int, stored: Callable[[int, int, int], Tensor]) -> Tensor:
    """Clebsch-Gordan coefficients of unit norm. Their signs changed between releases, so files hold them."""
    if min(l1, l2, l3) > 0:
        return stored(l1, l2, l3).double()
    size = 2 * max(l1, l2, l3) + 1
    return torch.eye(size, dtype=torch.float64).reshape(2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1) / math.sqrt(size)


def activation(name: str) -> Activation:
    if name not in FUNCTIONS:
        raise Unsupported(f"the activation {name}")
    return Activation(name, GAINS[name])


def perceptron(x: Tensor, layers: list[Tensor], act: Activation) -> Tensor:
    for weights in layers:
        x = act.gain * FUNCTIONS[act.name](x @ weights.double() / math.sqrt(len(weights)))
    return x


def bessel(r: Tensor, frequencies: Tensor) -> Tensor:
    return torch.sin(r[:, None] * frequencies.double()) / r[:, None]
