"""SevenNet checkpoints: a configuration, and weights whose shapes follow from it.

x <- gate(mix(convolve(up(x))) / denominator + skip(x)),    energy = scale readout(x) + shift
"""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from cellsmith.core.errors import InputError
from cellsmith.potentials.checkpoints import conventions
from cellsmith.potentials.checkpoints.clebsch_gordan import clebsch_gordan
from cellsmith.potentials.checkpoints.conventions import Irreps, Unsupported, activation, channels, products
from cellsmith.potentials.engine.network import (
    SCALAR,
    Activation,
    Affine,
    Convolution,
    Gate,
    Irrep,
    Network,
    Operation,
    Path,
    polynomial_envelope,
)

MODAL_LAYERS = {
    "onehot_to_feature_x": "use_modal_node_embedding",
    "self_interaction_1": "use_modal_self_inter_intro",
    "self_interaction_2": "use_modal_self_inter_outro",
    "reduce_input_to_hidden": "use_modal_output_block",
}
Key = TypeVar("Key")
SORTED_SINCE = (0, 11, 0)  # earlier releases keep radial weights in the order that paths are found


class SevenNetReader:
    package = "sevenn"

    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.config = config
        self.weights = weights

    def heads(self) -> list[str]:
        return _by_number(self.config["_modal_map"]) if self.config.get("use_modality") else []

    def read(self, head: int) -> Network:
        if "version" not in self.config:
            raise InputError("its configuration names no SevenNet version")
        return _SevenNetLayers(self, head).network()


def _by_number(numbers: dict[Key, int]) -> list[Key]:
    return sorted(numbers, key=numbers.__getitem__)


class _SevenNetLayers:
    """Of one head."""

    def __init__(self, reader: SevenNetReader, head: int) -> None:
        config = reader.config
        self.config = config
        self.weights = reader.weights
        self.head = head
        self.heads = len(reader.heads())
        self.cutoff = float(config["cutoff"])
        self.layers = config["num_convolution_layer"]
        self.numbers = _by_number(config["_type_map"])
        degree = config["lmax_edge"] if config.get("lmax_edge", -1) > 0 else config["lmax"]
        self.harmonics = [(l, (-1) ** l if config["is_parity"] else 1) for l in range(degree + 1)]
        self.envelope = config["cutoff_function"]
        self.kink = self.envelope["cutoff_on"] if self.envelope["cutoff_function_name"] == "XPLOR" else None
        release = tuple(int(part) for part in config["version"].split(".")[:3])
        self.sorted_weights = release >= SORTED_SINCE and config["version"] != "0.11.0.dev0"
        # Trained with a library of fused kernels: the weights are e3nn's, but its coefficients are not saved.
        cuequivariance = (config.get("cuequivariance_config") or {}).get("use")
        fused = config.get("use_flash_tp") or config.get("use_oeq") or cuequivariance
        self.accelerated = bool(fused) and self.sorted_weights

    def refuse_unsupported(self) -> None:
        config = self.config
        interaction = config.get("interaction_type", "nequip")
        basis = config["radial_basis"]
        envelope = self.envelope["cutoff_function_name"]
        normalized = config.get("_normalize_sph", self.sorted_weights)
        parts = {
            f"the interaction type {interaction}": interaction != "nequip",
            "a read-out network (readout_as_fcn)": config.get("readout_as_fcn"),
            "harmonics of unnormalized vectors (_normalize_sph)": not normalized,
            f"the radial basis {basis}": basis["radial_basis_name"] != "bessel",
            f"the cutoff function {envelope}": envelope not in ("XPLOR", "poly_cut"),
        }
        for part, present in parts.items():
            if present:
                raise Unsupported(part)

    def linear(self, x: Affine, name: str, sources: Irreps, targets: Irreps, factor: float = 1.0) -> Affine:
        """A linear layer on factor x. A multi-fidelity model appends its head, one-hot, to the scalars."""
        switch = MODAL_LAYERS.get(name.lstrip("0123456789_"))
        modal = self.heads if switch and self.config.get(switch) else 0
        if modal:
            sources = [*sources, (modal, SCALAR)]
        matrices = conventions.linear(self.weights[f"{name}.linear.weight"], sources, targets)
        stored = self.weights.get(f"{name}.linear.bias", torch.empty(0))
        offset = Affine({}, stored.double()[None] if stored.numel() else None)
        if modal:
            offset += Affine({}, matrices[SCALAR][:, self.head - modal])
            matrices[SCALAR] = matrices[SCALAR][:, :-modal]
        return x.then({irrep: factor * m for irrep, m in matrices.items()}, offset.bias)

    def basis(self, r: Tensor) -> Tensor:
        if self.kink is None:
            envelope = polynomial_envelope(r / self.cutoff, self.envelope.get("poly_cut_p_value", 6))
        else:
            s = ((r * r - self.kink**2) / (self.cutoff**2 - self.kink**2)).clamp(min=0)
            envelope = (1 - s) ** 2 * (1 + 2 * s)
        count = self.config["radial_basis"].get("bessel_basis_num", 8)
        plain = math.pi / self.cutoff * torch.arange(1, count + 1)
        frequencies = self.weights.get("edge_embedding.basis_function.coeffs", plain)
        return 2 / self.cutoff * conventions.bessel(r, frequencies) * envelope[:, None]

    def irreps(self, layer: int, before: Irreps) -> Irreps:
        """The features that enter a layer, given those that entered the one before."""
        config = self.config
        if config.get("irreps_manual"):
            irreps = conventions.parse(config["irreps_manual"][layer])
            if len(channels(irreps)) < len(irreps) or SCALAR not in channels(irreps):
                raise Unsupported(f"the features {config['irreps_manual'][layer]}")
            return irreps
        if layer in (0, self.layers):
            return [(config["channel"], SCALAR)]
        degree = config["lmax_node"] if config.get("lmax_node", -1) > 0 else config["lmax"]
        reached = sorted({product.target for product in products(before, self.harmonics)})
        return [(config["channel"], (l, parity)) for l, parity in reached if l <= degree]

    def convolution(self, x: Affine, layer: int, irreps: Irreps, degree: int) -> Convolution:
        name = f"{layer}_convolution"

        def stored(l1: int, l2: int, l3: int) -> Tensor:
            if self.accelerated:
                return clebsch_gordan(l1, l2, l3)
            return self.weights[f"{name}.convolution._compiled_main_left_right._w3j_{l1}_{l2}_{l3}"]

        is_last = layer == self.layers - 1
        paths = []
        for n, source, l, target in products(irreps, self.harmonics):
            target_degree, parity = target
            if target_degree <= degree and (parity == 1 or not is_last):
                coupling = conventions.coupling(source[0], l, target_degree, stored)
                paths.append(Path(source, l, target, n, math.sqrt(2 * target_degree + 1) * coupling))
        if self.sorted_weights:
            paths.sort(key=lambda path: path.target)
        depth = len(self.config["weight_nn_hidden_neurons"])
        *hidden, last = (self.weights[f"{name}.weight_nn.layer{n}.weight"] for n in range(depth + 1))
        act = activation(self.config["act_radial"])

        def radial(r: Tensor, _: float) -> Tensor:
            return conventions.perceptron(self.basis(r), hidden, act)

        up = self.linear(x, f"{layer}_self_interaction_1", irreps, irreps)
        return Convolution(up, paths, radial, last.double() / math.sqrt(len(last)))

    def skip(self, x: Affine, layer: int, sources: Irreps, targets: Irreps) -> Affine:
        name = f"{layer}_self_connection_intro"
        kinds = self.config.get("self_connection_type", "nequip")
        kind = kinds if isinstance(kinds, str) else kinds[layer]
        if kind == "linear":
            return self.linear(x, name, sources, targets)
        if kind != "nequip":
            raise Unsupported(f"the self-connection {kind}")
        weights = self.weights[f"{name}.fc_tensor_product.weight"]
        return x.then(conventions.linear(weights, sources, targets, len(self.numbers)))

    def gate_activation(self, irrep: Irrep) -> Activation:
        l, parity = irrep
        if l > 0:
            return activation(self.config["act_gate"]["e"])
        return activation(self.config["act_scalar"]["e" if parity == 1 else "o"])

    def denominator(self, layer: int) -> float:
        key = f"{layer}_convolution.denominator"
        misspelt = f"{layer}_convolution.denumerator"  # by early releases
        return float(self.weights[key if key in self.weights else misspelt])

    def interaction(self, x: Affine, layer: int, sources: Irreps, targets: Irreps) -> list[Operation]:
        convolution = self.convolution(x, layer, sources, max(l for _, (l, _) in targets))
        gates = [(n, SCALAR) for n, (l, _) in targets if l > 0]
        gated = [(n, irrep) for irrep, n in sorted(channels(targets + gates).items())]
        messages = [(sum(runs), irrep) for irrep, runs in sorted(convolution.gives.items())]
        factor = 1 / self.denominator(layer)
        mixed = self.linear(convolution.output, f"{layer}_self_interaction_2", messages, gated, factor)
        activations = {irrep: self.gate_activation(irrep) for _, irrep in targets}
        gate = Gate(mixed + self.skip(x, layer, sources, gated), channels(targets), activations)
        return [convolution, gate]

    def per_element(self, name: str) -> Tensor:
        values = self.weights[f"rescale_atomic_energy.{name}"].double()
        return (values[self.head] if values.ndim == 2 else values).reshape(-1, 1)

    def network(self) -> Network:
        self.refuse_unsupported()
        irreps = self.irreps(0, [])
        count = len(self.numbers)
        one_hot = Affine({}, torch.eye(count, dtype=torch.float64))
        x = self.linear(one_hot, "onehot_to_feature_x", [(count, SCALAR)], irreps)
        operations: list[Operation] = []
        for layer in range(self.layers):
            sources = irreps
            irreps = self.irreps(layer + 1, sources)
            operations += self.interaction(x, layer, sources, irreps)
            x = operations[-1].output
        hidden = [(sum(n * (2 * l + 1) for n, (l, _) in irreps) // 2, SCALAR)]
        x = self.linear(x, "reduce_input_to_hidden", irreps, hidden)
        x = self.linear(x, "reduce_hidden_to_energy", hidden, [(1, SCALAR)])
        energy = x.then({SCALAR: self.per_element("scale")[:, None]}, self.per_element("shift"))
        return Network(self.numbers, self.cutoff, operations, energy, kink=self.kink)
