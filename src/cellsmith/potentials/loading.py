"""From a model's name or file to a `Model` on a device."""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import overload

import torch

from cellsmith.core.defaults import MODEL, PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.trust import place
from cellsmith.potentials.catalogue import check_not_damaged, locate, trained_elements
from cellsmith.potentials.checkpoints.readers import reader_for
from cellsmith.potentials.checkpoints.unpickle import is_script
from cellsmith.potentials.dispersion.d3 import D3
from cellsmith.potentials.engine.model import Model
from cellsmith.potentials.sums import Sum

# What a reader meets in a file that is whole, but holds other things than it expects.
UNEXPECTED = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RuntimeError)


def _choose_head(heads: list[str], head: str | None) -> int:
    if head is None:
        if len(heads) > 1:
            raise InputError(f"it has several heads; choose one with --head: {', '.join(heads)}")
        return 0
    if head in heads:
        return heads.index(head)
    in_lower_case = [name.lower() for name in heads]
    if head.lower() in in_lower_case:
        return in_lower_case.index(head.lower())
    raise InputError(f"it has no head {head!r}; its heads are: {', '.join(heads) or 'none'}")


def _build(data: bytes, name: str, head: str | None, device: Device) -> Model:
    """From a checkpoint's bytes. A pickled model is a call of this function."""
    chosen = place(device, [])
    identity = {"model": name, "model_sha256": hashlib.sha256(data).hexdigest()}
    check_not_damaged(name, identity["model_sha256"])
    reader = reader_for(data)
    heads = reader.heads()
    number = _choose_head(heads, head)
    if len(heads) > 1:
        identity["head"] = heads[number]
    rebuild = partial(_build, data, name, head)
    with torch.inference_mode(False):  # tensors made in that mode could not be filled outside it
        network = reader.read(number)
        numbers = trained_elements(identity["model_sha256"], network.numbers)
        return Model(network, numbers, chosen, identity, rebuild)


def _refuse_script(data: bytes, path: Path) -> None:
    """An export to TorchScript keeps its architecture as code only."""
    if not is_script(data):
        return
    original = re.sub(r"_compiled(?=\.model$)|(?<=\.model)-lammps\.pt$", "", path.name)
    if original == path.name:
        original = "MACE's plain .model file or SevenNet's checkpoint_best.pth"
    raise InputError(f"it is compiled to TorchScript; give {original}, which the same training wrote")


def _load(model: str | Path, head: str | None, chosen: Device) -> Model:
    name, path = locate(model)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        _refuse_script(data, path)
        return _build(data, name, None if head is None else str(head), chosen)
    except InputError as error:
        raise InputError(f"cannot load {model}: {error}") from error
    except torch.OutOfMemoryError:
        raise
    except KeyError as error:
        raise InputError(f"cannot load {model}: it lacks the entry {error.args[0]}") from error
    except UNEXPECTED as error:
        raise InputError(
            f"cannot load {model}: its settings and weights do not fit together "
            "as SevenNet, Nequix or MACE save them"
        ) from error


@overload
def load_model(
    model: str | Path = ...,
    device: str | torch.device | Device | None = ...,
    precision: str = ...,
    head: str | None = ...,
    d3: None = ...,
) -> Model: ...


@overload
def load_model(
    model: str | Path = ...,
    device: str | torch.device | Device | None = ...,
    precision: str = ...,
    head: str | None = ...,
    d3: str | None = ...,
) -> Model | Sum: ...


@known_keywords
def load_model(
    model: str | Path = MODEL,
    device: str | torch.device | Device | None = None,
    precision: str = PRECISION,
    head: str | None = None,
    d3: str | None = None,
) -> Model | Sum:
    """Load a SevenNet, Nequix or MACE model, by name or from a file. No code in the file is run.

    `d3` adds the dispersion correction for that functional, such as "pbe" or "pbe-zero".
    """
    chosen = place(choose_device(device, precision), [])
    if d3 is None:
        return _load(model, head, chosen)
    correction = D3(d3, device=chosen, precision=precision)  # a wrong name is refused before a download
    return _load(model, head, chosen) + correction
