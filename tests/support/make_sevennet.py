"""Builds SevenNet checkpoints with random weights."""

import re
from pathlib import Path

import numpy as np
import sevenn
import torch
import yaml
from ase.data import chemical_symbols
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


MATERIALS = chemical_symbols[1:84] + chemical_symbols[89:95]
# The tasks of the makers' multi-fidelity models, as `sevenn checkpoint` lists them.
MODALS = {
    "sevennet-mf-ompa": ["omat24", "mpa"],
    "sevennet-omni": [
        *("omat24", "mpa", "omol25_low", "omol25_high", "matpes_pbe", "matpes_r2scan", "mp_r2scan"),
        *("oc20", "oc22", "spice", "qcml", "odac23", "pet_mad"),
    ],
}


def newer_sevennet(path, name, narrowing=1):
    """MF-ompa's, OMat's or Omni's architecture, from sevenn's preset, with that many times fewer channels."""
    preset = Path(sevenn.__file__).with_name("presets") / "mf_ompa_fine_tune.yaml"
    config = yaml.safe_load(preset.read_text())["model"]
    config |= chemical_species_preprocess(MATERIALS, universal=name in MODALS)
    config["conv_denominator"] = 1.0  # so that messages count, as they do after training
    elements = config["chemical_species"]
    irreps = config["irreps_manual"]
    rng = np.random.default_rng(0)
    if name in MODALS:
        modals = {modal: number for number, modal in enumerate(MODALS[name])}
        config |= {"use_modality": True, "_modal_map": modals, "_number_of_modalities": len(modals)}
        config |= {"use_modal_wise_shift": True, "use_modal_wise_scale": False}
        config["shift"] = rng.normal(size=(len(modals), len(elements))).tolist()
    else:  # OMat has one task, and only the irreps of the harmonics
        irreps[1:-1] = [irreps[1]] * len(irreps[1:-1])
        config["shift"] = rng.normal(size=len(elements)).tolist()
    config["irreps_manual"] = [
        re.sub(r"\d+(?=x)", lambda count: str(int(count[0]) // narrowing), layer) for layer in irreps
    ]
    return random_sevennet(path, **config)
