"""A result's local fields, as a file for ParaView."""

import json
from pathlib import Path

import numpy as np

from cellsmith.voxels.files.vti import write_vti
from cellsmith.voxels.result import Homogenized


def write_fields(path: Path, result: Homogenized, labels: np.ndarray) -> None:
    """One array for the labels and one for each component, with the result's summary."""
    arrays = {"label": labels.astype(np.int64) if labels.dtype.kind == "f" else labels}
    for name, field in result.fields.items():
        for position, component in enumerate(result.physics.names):
            arrays[f"{name}_{component}"] = field[..., position]
    write_vti(path, arrays, result.settings.spacing, json.dumps(result.summary()))
