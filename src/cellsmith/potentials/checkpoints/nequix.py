"""Nequix checkpoints: a line of JSON, then NumPy arrays without names, in the order that they are read here.

x <- gate(norm(mix(convolve(up(x))) / sqrt(neighbours) + skip(x))),    energy = scale readout(x) + shift
"""

import io
import json
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.errors import InputError
from cellsmith.potentials.checkpoints import conventions
from cellsmith.potentials.checkpoints.clebsch_gordan import clebsch_gordan
from cellsmith.potentials.checkpoints.conventions import Unsupported
from cellsmith.potentials.engine.network import (
    SCALAR,
    Activation,
    Affine,
    Convolution,
    Gate,
    Irrep,
    LayerNorm,
    Matrices,
    Network,
    Operation,
    Path,
    Space,
    polynomial_envelope,
    with_gates,
)

SILU = Activation("silu", 1.6765648)  # e3nn-jax's gain for a unit second moment, which is not e3nn's
NORM_EPSILON = 1e-12
DAMAGED = "the file is cut short or damaged; copy or download it again"


class NequixReader:
    package = "nequix"

    def __init__(self, data: bytes) -> None:
        line, _, self.arrays = data.partition(b"\n")
        try:
            self.config: dict[str, Any] = json.loads(line)
        except ValueError as error:
            raise InputError(
                "it starts like a Nequix file (.nqx), but not with a whole line of JSON"
            ) from error
        if self.arrays.startswith(b"PK"):
            raise InputError(
                "it is in the format of Nequix's PyTorch back end; give the .nqx file that "
                'NequixCalculator(model_path=..., backend="jax") writes beside it'
            )

    def heads(self) -> list[str]:
        return []

    def read(self, head: int) -> Network:
        return _NequixLayers(self).network()


class _NequixLayers:
    def __init__(self, reader: NequixReader) -> None:
        self.config = reader.config
        self.stream = io.BytesIO(reader.arrays)
        self.cutoff = float(self.config["cutoff"])
        self.numbers = sorted(self.config["atomic_numbers"])
        self.harmonics = [(l, (-1) ** l) for l in range(self.config["lmax"] + 1)]
        self.operations: list[Operation] = []

    def take(self, *shape: int) -> Tensor:
        """The next array."""
        try:
            array = np.lib.format.read_array(self.stream, allow_pickle=False).astype(float)
        except Exception as error:  # NumPy parses the header as Python, so damage may raise anything
            raise InputError(DAMAGED) from error
        if array.shape != shape:
            raise InputError(f"it holds an array of shape {array.shape} where its settings call for {shape}")
        if not np.isfinite(array).all():
            raise InputError("it holds weights that are not finite")
        return torch.from_numpy(array)

    def linear(self, sources: Space, targets: Space, by_element: bool = False) -> Matrices:
        elements = (len(self.numbers),) if by_element else ()
        matrices = {}
        for irrep in sorted(sources.keys() & targets.keys()):
            shape = (sum(sources[irrep]), sum(targets[irrep]))
            matrices[irrep] = self.take(*elements, *shape).reshape(-1, *shape) / math.sqrt(shape[0])
        return matrices

    def convolution(self, x: Affine, sources: Space, targets: Space) -> Convolution:
        config = self.config
        irreps = [(count, irrep) for irrep, (count,) in sources.items()]
        paths = []
        for n, source, l, target in conventions.products(irreps, self.harmonics):
            if target in targets:
                coupling = math.sqrt(2 * target[0] + 1) * clebsch_gordan(source[0], l, target[0])
                paths.append(Path(source, l, target, n, coupling))
        paths.sort(key=lambda path: path.target)
        widths = [config["radial_basis_size"], *[config["radial_mlp_size"]] * config["radial_mlp_layers"]]
        widths.append(sum(path.channels for path in paths))
        *hidden, last = (self.take(*shape) for shape in pairwise(widths))
        frequencies = math.pi / self.cutoff * torch.arange(1, widths[0] + 1, dtype=torch.float64)

        def radial(r: Tensor, _: float) -> Tensor:
            envelope = polynomial_envelope(r / self.cutoff, config["radial_polynomial_p"])
            values = 2 / self.cutoff * conventions.bessel(r, frequencies) * envelope[:, None]
            for weights in hidden:
                values = torch.nn.functional.silu(values @ weights)
            return values

        up = x.then(self.linear(sources, sources))
        return Convolution(up, paths, radial, last / math.sqrt(config["avg_n_neighbors"]))

    def norm(self, x: Affine, space: Space) -> LayerNorm:
        gains = {irrep: self.take(sum(runs)) for irrep, runs in space.items()}
        # Nequix sums over the channels, and both weights by 1 / (2 l + 1) and takes the mean over m.
        shares = {(l, parity): 1 / ((2 * l + 1) ** 2 * len(space)) for l, parity in space}
        return LayerNorm(x, space, gains, shares, NORM_EPSILON)

    def interaction(self, x: Affine, sources: Space, channels: dict[Irrep, int]) -> Gate:
        gated = with_gates(channels)
        convolution = self.convolution(x, sources, gated)
        self.operations.append(convolution)
        mixed = convolution.output.then(self.linear(convolution.gives, gated))
        mixed += x.then(self.linear(sources, gated, self.config["index_weights"]))
        if self.config["layer_norm"]:
            norm = self.norm(mixed, gated)
            self.operations.append(norm)
            mixed = norm.output
        gate = Gate(mixed, channels, dict.fromkeys(channels, SILU))
        self.operations.append(gate)
        return gate

    def hidden_channels(self) -> dict[Irrep, int]:
        text = self.config["hidden_irreps"]
        irreps = conventions.parse(text)
        kinds = [irrep for _, irrep in irreps]
        if SCALAR not in kinds or kinds != [irrep for irrep in self.harmonics if irrep in kinds]:
            raise Unsupported(f"the features {text}")
        return conventions.channels(irreps)

    def network(self) -> Network:
        config = self.config
        count = len(self.numbers)
        hidden = self.hidden_channels()
        isolated = self.take(count)
        x = Affine({}, torch.eye(count, dtype=torch.float64))
        space: Space = {SCALAR: (count,)}
        for channels in [*[hidden] * (config["n_layers"] - 1), {SCALAR: hidden[SCALAR]}]:
            gate = self.interaction(x, space, channels)
            x = gate.output
            space = gate.gives
        readout = config["scale"] * self.linear(space, {SCALAR: (1,)})[SCALAR]
        energy = x.then({SCALAR: readout}, (isolated + config["shift"])[:, None])
        return Network(self.numbers, self.cutoff, self.operations, energy)
