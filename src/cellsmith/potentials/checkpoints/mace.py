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

BLOCKS = tuple(
    f"RealAgnostic{kind}InteractionBlock" for kind in ("", "Residual", "Density", "DensityResidual")
)
PARTS = {
    "node_embedding", "radial_embedding", "spherical_harmonics", "atomic_energies_fn", "interactions",
    "products", "readouts", "scale_shift", "pair_repulsion_fn",
}  # fmt: skip
BLOCK_PARTS = {"linear_up", "conv_tp", "conv_tp_weights", "linear", "skip_tp", "density_fn", "reshape"}
ZBL_RATES, BOHR, COULOMB = (3.2, 0.9423, 0.4028, 0.2016), 0.529, 14.3996  # to the digits that MACE uses


def heads(model: Stub) -> list[str]:
    return [str(head) for head in model.get("heads") or []]


def _expect(module: Stub, *kinds: str, parts: set[str] | None = None) -> Stub:
    if module.kind not in kinds:
        raise Unsupported(f"the module {module.kind}")
    if parts is not None and (others := module.children.keys() - parts):
        raise Unsupported(f"the part {', '.join(sorted(others))} of {module.kind}")
    return module


def _irreps(stub: Stub) -> Irreps:
    """e3nn's Irreps, its blocks and its irreps are all subclasses of tuple."""
    return [(int(n), (*irrep.args[0],)) for n, irrep in (block.args[0] for block in stub.args[0])]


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


class _Reader:
    def __init__(self, model: Stub, head: int) -> None:
        self.model, self.head = _expect(model, "MACE", "ScaleShiftMACE", parts=PARTS), head
        self.numbers = model["atomic_numbers"].long()
        self.radial = _expect(model["radial_embedding"], "RadialEmbeddingBlock")
        _expect(self.radial["bessel_fn"], "BesselBasis")
        _expect(self.radial["cutoff_fn"], "PolynomialCutoff")
        self.agnesi = self.radial.get("distance_transform") and _expect(
            self.radial["distance_transform"], "AgnesiTransform"
        )
        harmonics = _expect(model["spherical_harmonics"], "SphericalHarmonics")
        if not harmonics["normalize"] or harmonics["normalization"] != "component":
            raise Unsupported("spherical harmonics with another normalization")
        self.operations: list[Operation] = []

    def of_head(self, values: Tensor) -> float:
        return float(values.flatten()[self.head if values.numel() > 1 else 0])

    def pair_sums(self, values: Tensor) -> Tensor:
        return values.double()[:, None] + values.double()

    def radial_function(self, function: Callable[[Tensor], Tensor]) -> RadialFunction:
        """`function` of the Bessel basis, with the envelope applied before it or after."""
        bessel, cutoff, agnesi = self.radial["bessel_fn"], self.radial["cutoff_fn"], self.agnesi

        def radial(r: Tensor, scale: float) -> Tensor:
            envelope = polynomial_envelope(r / float(cutoff["r_max"]), int(cutoff["p"]))[:, None]
            if agnesi:
                x, (a, p, q) = r / scale, (float(agnesi[name]) for name in "apq")
                r = 1 / (1 + a * x**q / (1 + x ** (q - p)))
            basis = float(bessel["prefactor"]) * conventions.bessel(r, bessel["bessel_weights"])
            return (
                function(basis * envelope)
                if self.radial.get("apply_cutoff", True)
                else function(basis) * envelope
            )

        return radial

    def convolution(self, x: Affine, block: Stub) -> Convolution:
        product = _expect(block["conv_tp"], "TensorProduct")
        sources, harmonics, targets = (_irreps(product[f"irreps_{name}"]) for name in ("in1", "in2", "out"))
        stored, paths = _stored_couplings(product), []
        for number, instruction in enumerate(product["instructions"]):
            i, j, target, mode, _, weight, *_ = instruction.args
            (n, a), (_, (l, _)), (_, b) = sources[i], harmonics[j], targets[target]
            if mode != "uvu" or target != number or len(channels(sources)) < len(sources):
                raise Unsupported("a tensor product with unusual paths")
            # MACE's edges point from the sender to the receiver, and ours the other way.
            paths.append(Path(a, l, b, n, (-1) ** l * weight * conventions.coupling(a[0], l, b[0], stored)))
        *layers, last = _expect(block["conv_tp_weights"], "FullyConnectedNet").children.values()
        weights, act = [layer["weight"] for layer in layers], _activation(layers[0]["act"])
        hidden = self.radial_function(lambda basis: conventions.perceptron(basis, weights, act))
        output = last["weight"].double() / math.sqrt(len(last["weight"]))
        return Convolution(x.then(_linear(block["linear_up"])), paths, hidden, output)

    def density(self, block: Stub) -> RadialFunction:
        (layer,) = _expect(block["density_fn"], "FullyConnectedNet").children.values()
        weights = layer["weight"].double() / math.sqrt(len(layer["weight"]))
        return self.radial_function(lambda basis: torch.tanh((basis @ weights) ** 2))

    def polynomials(self, contractions: Stub) -> list[Polynomial]:
        polynomials = []
        for (_, irrep), part in zip(
            _irreps(contractions["irreps_out"]), contractions["contractions"].children.values(), strict=True
        ):
            lower = list(part["weights"].get("_parameters").values())
            for n, weights in enumerate([part["weights_max"], *lower]):
                order = part["correlation"] - n
                basis = part[f"U_matrix_{order}"].double()
                if basis.any():
                    polynomials.append(
                        Polynomial(irrep, basis.reshape(-1, *basis.shape[-order - 1 :]), weights.double())
                    )
        return polynomials

    def interaction(self, x: Affine, block: Stub, product: Stub) -> Affine:
        kind = _expect(block, *BLOCKS, parts=BLOCK_PARTS).kind
        skip = _expect(block["skip_tp"], "FullyConnectedTensorProduct")
        by_element = conventions.linear(
            skip["weight"], _irreps(skip["irreps_in1"]), _irreps(skip["irreps_out"]), len(self.numbers)
        )
        convolution, density = self.convolution(x, block), self.density(block) if "Density" in kind else None
        factor = 1.0 if density else 1 / float(block["avg_num_neighbors"])
        mixed = convolution.output.then({irrep: factor * m for irrep, m in _linear(block["linear"]).items()})
        contractions = _expect(
            _expect(product, "EquivariantProductBasisBlock")["symmetric_contractions"], "SymmetricContraction"
        )
        sources = [irrep for _, irrep in _irreps(contractions["irreps_in"])]
        residual = "Residual" in kind
        contraction = Contraction(
            mixed if residual else mixed.then(by_element), sources, self.polynomials(contractions), density
        )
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
        self.operations.append(
            Gate(x.then({SCALAR: first[:, :, own]}), {SCALAR: width}, {SCALAR: _activation(act)})
        )
        return self.operations[-1].output.then({SCALAR: second[:, own, self.head, None]})

    def repulsion(self, scale: float) -> Repulsion | None:
        if (zbl := self.model.get("pair_repulsion_fn")) is None:
            return None
        z = self.numbers.double()
        screening = (
            float(_expect(zbl, "ZBLBasis")["a_prefactor"]) * BOHR / self.pair_sums(z ** float(zbl["a_exp"]))
        )
        strength = 0.5 * scale * COULOMB * z[:, None] * z
        pairs = torch.stack([strength, screening, self.pair_sums(zbl["covalent_radii"][self.numbers])], dim=2)
        return Repulsion(pairs, tuple(zbl["c"].tolist()), ZBL_RATES, int(zbl["p"]))

    def network(self) -> Network:
        model, energy = self.model, Affine()
        x = Affine(
            {}, _linear(_expect(model["node_embedding"], "LinearNodeEmbeddingBlock")["linear"])[SCALAR][0]
        )
        blocks, products, readouts = (
            list(model[name].children.values()) for name in ("interactions", "products", "readouts")
        )
        for layer, (block, product) in enumerate(zip(blocks, products, strict=True)):
            x = self.interaction(x, block, product)
            if len(readouts) > 1 or layer == len(blocks) - 1:
                energy += self.readout(x, readouts[min(layer, len(readouts) - 1)])
        scaling = model.get("scale_shift")
        scale, shift = (self.of_head(scaling[name]) for name in ("scale", "shift")) if scaling else (1.0, 0.0)
        isolated = torch.atleast_2d(model["atomic_energies_fn"]["atomic_energies"].double())[self.head]
        energy = energy.then({SCALAR: isolated.new_full((1, 1, 1), scale)}, (isolated + shift)[:, None])
        scales = 0.5 * self.pair_sums(self.agnesi["covalent_radii"][self.numbers]) if self.agnesi else None
        cutoff, numbers = float(model["r_max"]), self.numbers.tolist()
        return Network(numbers, cutoff, self.operations, energy, scales, repulsion=self.repulsion(scale))


def read(model: Stub, head: int) -> Network:
    return _Reader(model, head).network()
