"""From a model's name or file to a `Model` on a device."""

import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from cellsmith.core.device import choose_device
from cellsmith.core.errors import InputError
from cellsmith.potentials.catalogue import locate
from cellsmith.potentials.checkpoints import mace, sevennet
from cellsmith.potentials.checkpoints.unpickle import Stub, read_archive
from cellsmith.potentials.engine.model import Model

DAMAGED = (pickle.UnpicklingError, zipfile.BadZipFile, EOFError)
UNEXPECTED = (LookupError, TypeError, AttributeError, ValueError, RuntimeError)


def _reader(checkpoint: Any) -> Any:
    if isinstance(checkpoint, Stub):
        return mace
    if isinstance(checkpoint, dict) and {"config", "model_state_dict"} <= checkpoint.keys():
        return sevennet
    raise InputError("it is neither a SevenNet checkpoint nor a whole MACE model (a .model file)")


def _choose_head(heads: list[str], head: str | None) -> int:
    if head is None and len(heads) > 1:
        raise InputError(f"it has several heads; choose one with --head: {', '.join(heads)}")
    for spelling in (str, str.lower):
        if head is not None and spelling(head) in (names := [spelling(name) for name in heads]):
            return names.index(spelling(head))
    if head is not None:
        raise InputError(f"it has no head {head!r}; its heads are: {', '.join(heads) or 'none'}")
    return 0


def load_model(
    model: str | Path = "sevennet-0",
    device: str | torch.device | None = None,
    precision: str = "single",
    head: str | None = None,
) -> Model:
    """Load a SevenNet or MACE model, by name or from a file. No code in the file is run."""
    chosen = choose_device(device, precision)
    name, path = locate(model)
    data = path.read_bytes()
    identity = {"model": name, "model_sha256": hashlib.sha256(data).hexdigest()}
    try:
        checkpoint = read_archive(data)
        reader = _reader(checkpoint)
        heads = reader.heads(checkpoint)
        number = _choose_head(heads, head)
        identity |= {"head": heads[number]} if len(heads) > 1 else {}
        return Model(reader.read(checkpoint, number), chosen, identity)
    except InputError as error:
        raise InputError(f"cannot load {model}: {error}") from error
    except DAMAGED as error:
        raise InputError(f"cannot load {model}: the file is damaged ({error})") from error
    except UNEXPECTED as error:
        raise InputError(f"cannot load {model}: its contents are not as expected ({error!r})") from error
