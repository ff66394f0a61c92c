"""SevenNet checkpoints: a configuration, and weights whose shapes follow from it.

x <- gate(mix(convolve(up(x))) / denominator + skip(x)),    energy = scale readout(x) + shift
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from cellsmith.core.errors import InputError
from cellsmith.potentials.checkpoints import conventions
from cellsmith.potentials.checkpoints.clebsch_gordan import clebsch_gordan
from cellsmith.potentials.checkpoints.conventions import Irreps, Unsupported, activation, channels
from cellsmith.potentials.engine.network import (
    SCALAR,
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


def heads(checkpoint: dict) -> list[str]:
    config = checkpoint["config"]
    return sorted(config["_modal_map"], key=config["_modal_map"].get) if config.get("use_modality") else []


def _parse(text: str) -> Irreps:
    blocks = re.findall(r"(?:(\d+)x)?(\d+)([eo])", text)
    return [(int(n or 1), (int(l), 1 if parity == "e" else -1)) for n, l, parity in blocks]


class _Reader:
    def __init__(self, checkpoint: dict, head: int) -> None:
        self.config, self.weights, self.head = checkpoint["config"], checkpoint["model_state_dict"], head
        config, self.heads = self.config, len(heads(checkpoint))
        self.cutoff, self.layers = float(config["cutoff"]), config["num_convolution_layer"]
        self.numbers = sorted(config["_type_map"], key=config["_type_map"].get)
        degree = config["lmax_edge"] if config.get("lmax_edge", -1) > 0 else config["lmax"]
        self.harmonics = [(l, (-1) ** l if config["is_parity"] else 1) for l in range(degree + 1)]
        self.envelope = config["cutoff_function"]
        self.kink = self.envelope["cutoff_on"] if self.envelope["cutoff_function_name"] == "XPLOR" else None
        # Releases before 0.11 keep radial weights in the order that paths are found, not sorted by target.
        release = tuple(int(part) for part in config["version"].split(".")[:3])
        self.sorted_weights = release >= (0, 11, 0) and config["version"] != "0.11.0.dev0"
        # Trained with a library of fused kernels: the weights are e3nn's, but its coefficients are not saved.
        cuequivariance = (config.get("cuequivariance_config") or {}).get("use")
        fused = config.get("use_flash_tp") or config.get("use_oeq") or cuequivariance
        self.accelerated = bool(fused) and self.sorted_weights

    def refuse_unsupported(self) -> None:
        config = self.config
        interaction, basis = config.get("interaction_type", "nequip"), config["radial_basis"]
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
        modal = self.heads if self.config.get(MODAL_LAYERS.get(name.lstrip("0123456789_"))) else 0
        sources = [*sources, (modal, SCALAR)] if modal else sources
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

    def products(self, irreps: Irreps) -> list[tuple[int, Irrep, int, Irrep]]:
        """Channels, source, degree and target of every product with a harmonic."""
        return [
            (n, (l1, p1), l2, (l3, p1 * p2))
            for n, (l1, p1) in irreps
            for l2, p2 in self.harmonics
            for l3 in range(abs(l1 - l2), l1 + l2 + 1)
        ]

    def irreps(self, layer: int, before: Irreps) -> Irreps:
        """The features that enter a layer, given those that entered the one before."""
        config = self.config
        if config.get("irreps_manual"):
            irreps = _parse(config["irreps_manual"][layer])
            if len(channels(irreps)) < len(irreps) or SCALAR not in channels(irreps):
                raise Unsupported(f"the features {config['irreps_manual'][layer]}")
            return irreps
        if layer in (0, self.layers):
            return [(config["channel"], SCALAR)]
        degree = config["lmax_node"] if config.get("lmax_node", -1) > 0 else config["lmax"]
        return [
            (config["channel"], i) for i in sorted({p[3] for p in self.products(before)}) if i[0] <= degree
        ]

    def convolution(self, x: Affine, layer: int, irreps: Irreps, degree: int) -> Convolution:
        name = f"{layer}_convolution"

        def stored(l1: int, l2: int, l3: int) -> Tensor:
            if self.accelerated:
                return clebsch_gordan(l1, l2, l3)
            return self.weights[f"{name}.convolution._compiled_main_left_right._w3j_{l1}_{l2}_{l3}"]

        paths = [
            Path(a, l, b, n, math.sqrt(2 * b[0] + 1) * conventions.coupling(a[0], l, b[0], stored))
            for n, a, l, b in self.products(irreps)
            if b[0] <= degree and (layer < self.layers - 1 or b[1] == 1)
        ]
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
        kind, name = self.config.get("self_connection_type", "nequip"), f"{layer}_self_connection_intro"
        kind = kind if isinstance(kind, str) else kind[layer]
        if kind == "linear":
            return self.linear(x, name, sources, targets)
        if kind != "nequip":
            raise Unsupported(f"the self-connection {kind}")
        weights = self.weights[f"{name}.fc_tensor_product.weight"]
        return x.then(conventions.linear(weights, sources, targets, len(self.numbers)))

    def interaction(self, x: Affine, layer: int, sources: Irreps, targets: Irreps) -> list[Operation]:
        convolution = self.convolution(x, layer, sources, max(l for _, (l, _) in targets))
        gates = [(n, SCALAR) for n, (l, _) in targets if l > 0]
        gated = [(n, irrep) for irrep, n in sorted(channels(targets + gates).items())]
        messages = [(sum(runs), irrep) for irrep, runs in sorted(convolution.gives.items())]
        key = f"{layer}_convolution.denominator"
        factor = 1 / float(self.weights[key if key in self.weights else key.replace("nomin", "numer")])
        mixed = self.linear(convolution.output, f"{layer}_self_interaction_2", messages, gated, factor)
        scalars = self.config["act_scalar"]
        names = {
            (l, p): self.config["act_gate"]["e"] if l else scalars["e" if p == 1 else "o"]
            for _, (l, p) in targets
        }
        activations = {irrep: activation(name) for irrep, name in names.items()}
        return [
            convolution,
            Gate(mixed + self.skip(x, layer, sources, gated), channels(targets), activations),
        ]

    def per_element(self, name: str) -> Tensor:
        values = self.weights[f"rescale_atomic_energy.{name}"].double()
        return (values[self.head] if values.ndim == 2 else values).reshape(-1, 1)

    def network(self) -> Network:
        self.refuse_unsupported()
        irreps, count = self.irreps(0, []), len(self.numbers)
        one_hot = Affine({}, torch.eye(count, dtype=torch.float64))
        x = self.linear(one_hot, "onehot_to_feature_x", [(count, SCALAR)], irreps)
        operations: list[Operation] = []
        for layer in range(self.layers):
            sources, irreps = irreps, self.irreps(layer + 1, irreps)
            operations += self.interaction(x, layer, sources, irreps)
            x = operations[-1].output
        hidden = [(sum(n * (2 * l + 1) for n, (l, _) in irreps) // 2, SCALAR)]
        x = self.linear(x, "reduce_input_to_hidden", irreps, hidden)
        x = self.linear(x, "reduce_hidden_to_energy", hidden, [(1, SCALAR)])
        energy = x.then({SCALAR: self.per_element("scale")[:, None]}, self.per_element("shift"))
        return Network(self.numbers, self.cutoff, operations, energy, kink=self.kink)


def read(checkpoint: dict[str, Any], head: int) -> Network:
    if "version" not in checkpoint["config"]:
        raise InputError("its configuration names no SevenNet version")
    return _Reader(checkpoint, head).network()
