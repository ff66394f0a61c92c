"""The description that every checkpoint is read into. Tensors are float64, on the host.

A network is a chain of operations: convolutions, layer norms, gates and symmetric contractions. The input of
each, and the energy of an atom, is an affine function of earlier operations' outputs. Composing affine
functions when the file is read folds consecutive linear layers, embeddings and read-outs into one product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from cellsmith.core.kernels.trace import Value

Irrep = tuple[int, int]  # degree l and parity
Space = dict[Irrep, tuple[int, ...]]  # the channels of each irrep, in runs that an operation treats alike
Matrices = dict[Irrep, Tensor]  # [1 or elements, channels in, channels out]
RadialFunction = Callable[[Tensor, float], Tensor]  # distances [n], the pair's length scale -> [n, width]
SCALAR: Irrep = (0, 1)
Distance = TypeVar("Distance", Tensor, Value)  # on the host, or in a kernel


def polynomial_envelope(x: Distance, p: int) -> Distance:
    """Falls from 1 at x = 0 to 0 at x = 1, where its first two derivatives vanish too."""
    return 1 - x**p * (1 + p * (1 - x) + p * (p + 1) / 2 * (1 - x) ** 2)


@dataclass(frozen=True)
class Affine:
    terms: dict[Operation, Matrices] = field(default_factory=dict)
    bias: Tensor | None = None  # [1 or elements, scalar channels]
    is_output: bool = False  # of one operation, unchanged

    def then(self, matrices: Matrices, bias: Tensor | None = None) -> Affine:
        """This function, followed by a linear layer."""
        terms = {}
        for source, own in self.terms.items():
            terms[source] = {irrep: m @ matrices[irrep] for irrep, m in own.items() if irrep in matrices}
        carried = None if self.bias is None else (self.bias[:, None] @ matrices[SCALAR])[:, 0]
        return Affine(terms, carried) + Affine({}, bias)

    def __add__(self, other: Affine) -> Affine:
        terms = {source: dict(own) for source, own in self.terms.items()}
        for source, matrices in other.terms.items():
            own = terms.setdefault(source, {})
            own |= {irrep: m + own[irrep] if irrep in own else m for irrep, m in matrices.items()}
        biases = [b for b in (self.bias, other.bias) if b is not None]
        return Affine(terms, sum(biases[1:], biases[0]) if biases else None)


@dataclass(eq=False)
class Operation:
    input: Affine

    @property
    def takes(self) -> Space:
        raise NotImplementedError

    @property
    def gives(self) -> Space:
        raise NotImplementedError

    @property
    def output(self) -> Affine:
        eyes = {irrep: torch.eye(sum(runs), dtype=torch.float64)[None] for irrep, runs in self.gives.items()}
        return Affine({self: eyes}, is_output=True)


@dataclass(frozen=True)
class Path:
    source: Irrep
    degree: int  # of the spherical harmonic
    target: Irrep
    channels: int
    coupling: Tensor  # [2 l_source + 1, 2 degree + 1, 2 l_target + 1]


@dataclass(eq=False)
class Convolution(Operation):
    """out_i[path, c] = sum over neighbours j of w[path, c](r_ij) coupling(x_j[c], Y(r_j - r_i)).

    The radial weights are w = hidden(r) @ last. Paths to one irrep follow each other in its channels.
    """

    paths: list[Path]
    hidden: RadialFunction
    last: Tensor

    @property
    def takes(self) -> Space:
        return {path.source: (path.channels,) for path in self.paths}

    @property
    def gives(self) -> Space:
        targets = dict.fromkeys(path.target for path in self.paths)
        return {target: tuple(p.channels for p in self.paths if p.target == target) for target in targets}


@dataclass(eq=False)
class LayerNorm(Operation):
    """out[m, c] = gains[c] x[m, c] / sqrt(epsilon + sum over irreps of share x sum_{m, c} x[m, c]^2)."""

    space: Space
    gains: dict[Irrep, Tensor]
    shares: dict[Irrep, float]
    epsilon: float

    @property
    def takes(self) -> Space:
        return self.space

    @property
    def gives(self) -> Space:
        return self.space


@dataclass(frozen=True)
class Activation:
    name: str
    gain: float


def with_gates(channels: dict[Irrep, int]) -> Space:
    """What a gate takes, to give these channels."""
    gates = tuple(count for (l, _), count in channels.items() if l > 0)
    return {irrep: (count,) for irrep, count in channels.items()} | {SCALAR: (channels[SCALAR], *gates)}


@dataclass(eq=False)
class Gate(Operation):
    """Scalars pass through an activation. Each other channel is multiplied by an activated scalar, its gate.

    In the input, the gates follow the even scalars, in the order of `channels`.
    """

    channels: dict[Irrep, int]
    activations: dict[Irrep, Activation]  # of the scalars, or of the irrep's gates

    @property
    def takes(self) -> Space:
        return with_gates(self.channels)

    @property
    def gives(self) -> Space:
        return {irrep: (count,) for irrep, count in self.channels.items()}


@dataclass(frozen=True)
class Polynomial:
    """out[m, c] = sum basis[m, i1, ..., in, k] weights[element, k, c] x[i1, c] ... x[in, c]."""

    target: Irrep
    basis: Tensor
    weights: Tensor


@dataclass(eq=False)
class Contraction(Operation):
    """A sum of polynomials in each channel's components, after dividing by 1 + sum_j density(r_ij)."""

    sources: list[Irrep]
    polynomials: list[Polynomial]
    density: RadialFunction | None

    @property
    def takes(self) -> Space:
        return dict.fromkeys(self.sources, (self.polynomials[0].weights.shape[-1],))

    @property
    def gives(self) -> Space:
        return {p.target: (p.weights.shape[-1],) for p in self.polynomials}


@dataclass(frozen=True)
class Repulsion:
    """Each edge adds strength / r x sum_n weights_n exp(-rates_n r / screening) x envelope(r / reach)."""

    pairs: Tensor  # [elements, elements, 3]: strength, screening, reach
    weights: tuple[float, ...]
    rates: tuple[float, ...]
    power: int  # of the polynomial envelope


@dataclass
class Network:
    numbers: list[int]  # atomic number of each element
    cutoff: float
    operations: list[Operation]
    energy: Affine  # one scalar channel
    scales: Tensor | None = None  # [elements, elements], where radial functions depend on the pair
    kink: float | None = None  # a distance where the radial functions' second derivative jumps
    repulsion: Repulsion | None = None

    @property
    def has_parity(self) -> bool:
        """Whether a mirror image has the same energy. It does not where odd and even products are mixed."""
        layers = [layer for layer in self.operations if isinstance(layer, Convolution)]
        paths = [path for layer in layers for path in layer.paths]
        return all(path.target[1] == path.source[1] * (-1) ** path.degree for path in paths)
