"""MACE models as mace-torch saves them: a pickled tree of modules, from which the architecture is read.

    x <- linear(contract(mix(convolve(up(x))) / neighbours)) + skip(x)
    energy = scale sum readout(x) + shift

A plain block has no skip, but passes the messages through a linear layer that depends on the element.
A density block divides by 1 + density instead of by the mean number of neighbours.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cellsmith.potentials.checkpoints import conventions
from cellsmith.potentials.checkpoints.conventions import Irreps, Unsupported, channels
from cellsmith.potentials.checkpoints.unpickle import Stub, read_archive
from cellsmith.potentials.engine.network import (
    SCALAR,
    Activation,
    Affine,
    Contraction,
    Convolution,
    Gate,
    Matrices,
    Network,
    Operation,
    Path,
    Polynomial,
    RadialFunction,
    Repulsion,
    polynomial_envelope,
)

BLOCKS = (
    "RealAgnosticInteractionBlock",
    "RealAgnosticResidualInteractionBlock",
    "RealAgnosticDensityInteractionBlock",
    "RealAgnosticDensityResidualInteractionBlock",
)
PARTS = {
    "node_embedding",
    "radial_embedding",
    "spherical_harmonics",
    "atomic_energies_fn",
    "interactions",
    "products",
    "readouts",
    "scale_shift",
    "pair_repulsion_fn",
}
BLOCK_PARTS = {"linear_up", "conv_tp", "conv_tp_weights", "linear", "skip_tp", "density_fn", "reshape"}
# To the digits that MACE uses.
ZBL_RATES = (3.2, 0.9423, 0.4028, 0.2016)
BOHR = 0.529  # A
COULOMB = 14.3996  # eV A


class MaceReader:
    package = "mace"

    def __init__(self, model: Stub) -> None:
        self.model = model

    def heads(self) -> list[str]:
        return [str(head) for head in self.model.get("heads") or []]

    def read(self, head: int) -> Network:
        return _MaceLayers(self.model, head).network()


def _expect(module: Stub, *kinds: str, parts: set[str] | None = None) -> Stub:
    if module.kind not in kinds:
        raise Unsupported(f"the module {module.kind}")
    others = set() if parts is None else module.children.keys() - parts
    if others:
        raise Unsupported(f"the part {', '.join(sorted(others))} of {module.kind}")
    return module


def _irreps(stub: Stub) -> Irreps:
    """e3nn's Irreps, its blocks and its irreps are all subclasses of tuple."""
    irreps = []
    for block in stub.args[0]:
        count, irrep = block.args[0]
        l, parity = irrep.args[0]
        irreps.append((int(count), (l, parity)))
    return irreps


def _linear(module: Stub) -> Matrices:
    if _expect(module, "Linear").get("bias", torch.empty(0)).numel():
        raise Unsupported("a linear layer with a bias")
    return conventions.linear(module["weight"], _irreps(module["irreps_in"]), _irreps(module["irreps_out"]))


def _activation(module: Stub) -> Activation:
    name = _expect(module, "normalize2mom")["f"].kind.lower()
    if name not in conventions.FUNCTIONS:
        raise Unsupported(f"the activation {name}")
    return Activation(name, 1.0 if module.get("_is_id") else module["cst"])


def _stored_couplings(product: Stub) -> Callable[[int, int, int], Tensor]:
    """The coefficients are buffers of a TorchScript archive inside the pickle, which is read as data too."""

    def stored(l1: int, l2: int, l3: int) -> Tensor:
        saved = product["__codegen__"]["_compiled_main_left_right"]
        kind, archive = saved if isinstance(saved, tuple) else ("torchscript", saved)
        if kind != "torchscript":
            raise Unsupported(f"a tensor product saved as {kind} code")
        return read_archive(archive)[f"_w3j_{l1}_{l2}_{l3}"]

    return stored


def _paths(product: Stub) -> list[Path]:
    sources = _irreps(product["irreps_in1"])
    harmonics = _irreps(product["irreps_in2"])
    targets = _irreps(product["irreps_out"])
    stored = _stored_couplings(product)
    paths = []
    for number, instruction in enumerate(product["instructions"]):
        first, second, out, mode, _, weight, *_ = instruction.args
        count, source = sources[first]
        _, (l, _) = harmonics[second]
        _, target = targets[out]
        if mode != "uvu" or out != number or len(channels(sources)) < len(sources):
            raise Unsupported("a tensor product with unusual paths")
        sign = (-1) ** l  # MACE's edges point from the sender to the receiver, and ours the other way
        coupling = conventions.coupling(source[0], l, target[0], stored)
        paths.append(Path(source, l, target, count, sign * weight * coupling))
    return paths


def _polynomials(contractions: Stub) -> list[Polynomial]:
    targets = _irreps(contractions["irreps_out"])
    polynomials = []
    for (_, irrep), part in zip(targets, contractions["contractions"].children.values(), strict=True):
        lower = list(part["weights"].get("_parameters").values())
        for n, weights in enumerate([part["weights_max"], *lower]):
            order = part["correlation"] - n
            basis = part[f"U_matrix_{order}"].double()
            if basis.any():
                basis = basis.reshape(-1, *basis.shape[-order - 1 :])
                polynomials.append(Polynomial(irrep, basis, weights.double()))
    return polynomials


def _pair_sums(values: Tensor) -> Tensor:
    return values.double()[:, None] + values.double()


class _MaceLayers:
    """Of one head."""

    def __init__(self, model: Stub, head: int) -> None:
        self.model = _expect(model, "MACE", "ScaleShiftMACE", parts=PARTS)
        self.head = head
        self.numbers = model["atomic_numbers"].long()
        self.radial = _expect(model["radial_embedding"], "RadialEmbeddingBlock")
        _expect(self.radial["bessel_fn"], "BesselBasis")
        _expect(self.radial["cutoff_fn"], "PolynomialCutoff")
        transform = self.radial.get("distance_transform")
        self.agnesi = None if transform is None else _expect(transform, "AgnesiTransform")
        harmonics = _expect(model["spherical_harmonics"], "SphericalHarmonics")
        if not harmonics["normalize"] or harmonics["normalization"] != "component":
            raise Unsupported("spherical harmonics with another normalization")
        self.operations: list[Operation] = []

    def of_head(self, values: Tensor) -> float:
        return float(values.flatten()[self.head if values.numel() > 1 else 0])

    def radial_function(self, function: Callable[[Tensor], Tensor]) -> RadialFunction:
        """`function` of the Bessel basis, with the envelope applied before it or after."""
        bessel = self.radial["bessel_fn"]
        cutoff = self.radial["cutoff_fn"]

        def radial(r: Tensor, scale: float) -> Tensor:
            envelope = polynomial_envelope(r / float(cutoff["r_max"]), int(cutoff["p"]))[:, None]
            if self.agnesi is not None:
                a, p, q = (float(self.agnesi[name]) for name in "apq")
                x = r / scale
                r = 1 / (1 + a * x**q / (1 + x ** (q - p)))
            basis = float(bessel["prefactor"]) * conventions.bessel(r, bessel["bessel_weights"])
            if self.radial.get("apply_cutoff", True):
                return function(basis * envelope)
            return function(basis) * envelope

        return radial

    def convolution(self, x: Affine, block: Stub) -> Convolution:
        paths = _paths(_expect(block["conv_tp"], "TensorProduct"))
        *layers, last = _expect(block["conv_tp_weights"], "FullyConnectedNet").children.values()
        weights = [layer["weight"] for layer in layers]
        act = _activation(layers[0]["act"])
        hidden = self.radial_function(lambda basis: conventions.perceptron(basis, weights, act))
        output = last["weight"].double() / math.sqrt(len(last["weight"]))
        return Convolution(x.then(_linear(block["linear_up"])), paths, hidden, output)

    def density(self, block: Stub) -> RadialFunction:
        (layer,) = _expect(block["density_fn"], "FullyConnectedNet").children.values()
        weights = layer["weight"].double() / math.sqrt(len(layer["weight"]))
        return self.radial_function(lambda basis: torch.tanh((basis @ weights) ** 2))

    def interaction(self, x: Affine, block: Stub, product: Stub) -> Affine:
        kind = _expect(block, *BLOCKS, parts=BLOCK_PARTS).kind
        skip = _expect(block["skip_tp"], "FullyConnectedTensorProduct")
        by_element = conventions.linear(
            skip["weight"], _irreps(skip["irreps_in1"]), _irreps(skip["irreps_out"]), len(self.numbers)
        )
        convolution = self.convolution(x, block)
        density = self.density(block) if "Density" in kind else None
        factor = 1.0 if density else 1 / float(block["avg_num_neighbors"])
        mixed = convolution.output.then({irrep: factor * m for irrep, m in _linear(block["linear"]).items()})
        _expect(product, "EquivariantProductBasisBlock")
        contractions = _expect(product["symmetric_contractions"], "SymmetricContraction")
        sources = [irrep for _, irrep in _irreps(contractions["irreps_in"])]
        residual = "Residual" in kind
        if not residual:
            mixed = mixed.then(by_element)
        contraction = Contraction(mixed, sources, _polynomials(contractions), density)
        self.operations += [convolution, contraction]
        out = contraction.output.then(_linear(product["linear"]))
        return out + x.then(by_element) if residual and product["use_sc"] else out

    def readout(self, x: Affine, block: Stub) -> Affine:
        if _expect(block, "LinearReadoutBlock", "NonLinearReadoutBlock").kind == "LinearReadoutBlock":
            return x.then({SCALAR: _linear(block["linear"])[SCALAR][:, :, self.head, None]})
        first, second = (_linear(block[name])[SCALAR] for name in ("linear_1", "linear_2"))
        width = first.shape[2] // block.get("num_heads", 1)  # each head has hidden units of its own
        own = slice(self.head * width, (self.head + 1) * width)
        (act,) = block["non_linearity"]["acts"].children.values()
        gate = Gate(x.then({SCALAR: first[:, :, own]}), {SCALAR: width}, {SCALAR: _activation(act)})
        self.operations.append(gate)
        return gate.output.then({SCALAR: second[:, own, self.head, None]})

    def repulsion(self, scale: float) -> Repulsion | None:
        zbl = self.model.get("pair_repulsion_fn")
        if zbl is None:
            return None
        _expect(zbl, "ZBLBasis")
        z = self.numbers.double()
        screening = float(zbl["a_prefactor"]) * BOHR / _pair_sums(z ** float(zbl["a_exp"]))
        strength = 0.5 * scale * COULOMB * z[:, None] * z
        pairs = torch.stack([strength, screening, _pair_sums(zbl["covalent_radii"][self.numbers])], dim=2)
        return Repulsion(pairs, tuple(zbl["c"].tolist()), ZBL_RATES, int(zbl["p"]))

    def energy(self) -> Affine:
        """The sum of the read-outs, before its scale and shift."""
        model = self.model
        embedding = _expect(model["node_embedding"], "LinearNodeEmbeddingBlock")
        x = Affine({}, _linear(embedding["linear"])[SCALAR][0])
        blocks = list(model["interactions"].children.values())
        products = list(model["products"].children.values())
        readouts = list(model["readouts"].children.values())
        energy = Affine()
        for layer, (block, product) in enumerate(zip(blocks, products, strict=True)):
            x = self.interaction(x, block, product)
            if len(readouts) > 1 or layer == len(blocks) - 1:
                energy += self.readout(x, readouts[min(layer, len(readouts) - 1)])
        return energy

    def network(self) -> Network:
        model = self.model
        energy = self.energy()
        scaling = model.get("scale_shift")
        scale = self.of_head(scaling["scale"]) if scaling else 1.0
        shift = self.of_head(scaling["shift"]) if scaling else 0.0
        isolated = torch.atleast_2d(model["atomic_energies_fn"]["atomic_energies"].double())[self.head]
        return Network(
            numbers=self.numbers.tolist(),
            cutoff=float(model["r_max"]),
            operations=self.operations,
            energy=energy.then({SCALAR: isolated.new_full((1, 1, 1), scale)}, (isolated + shift)[:, None]),
            scales=0.5 * _pair_sums(self.agnesi["covalent_radii"][self.numbers]) if self.agnesi else None,
            repulsion=self.repulsion(scale),
        )
