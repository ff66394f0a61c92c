"""Builds SevenNet checkpoints with random weights."""

import sevenn
import torch
from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
from sevenn.model_build import build_E3_equivariant_model
from sevenn.util import chemical_species_preprocess


def random_sevennet(path, **changes):
    """A small model as this release of sevenn saves it."""
    torch.manual_seed(0)
    config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(["Mg", "O", "Si"])
    config |= {"channel": 6, "lmax": 1, "num_convolution_layer": 3, "version": sevenn.__version__}
    config |= {"shift": [-1.0, -2.0, -3.0], "scale": 1.7, "conv_denominator": 9.0} | changes
    network = build_E3_equivariant_model(config)
    for name, weights in network.named_parameters():
        if "bias" in name:
            weights.data.normal_()
    torch.save({"config": config, "model_state_dict": network.state_dict()}, path)
    return path
