"""Reads a `torch.save` archive as inert data.

No name in the pickle is imported. Tensors and plain containers are rebuilt by the functions here; any other
class or function becomes a `Stub`, which only records its name, arguments and state.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import Any

import torch

from cellsmith.core.errors import InputError

LARGEST = 8 * 2**30  # bytes unpacked; the largest published model has 0.3 GiB
LARGEST_EXPANDED = 2**20  # items of a tensor that repeats its data, as a constant that was broadcast does
STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# Stubs make any name harmless, but a model file that names something outside these is not to be trusted.
EXPECTED = {"torch", "__torch__", "e3nn", "mace", "sevenn", "numpy", "ase", "pathlib", "argparse", "datetime"}
EXPECTED |= {"cuequivariance", "cuequivariance_torch", "openequivariance", "opt_einsum_fx", "collections"}


class Stub:
    """Stands for an object of the class `kind`. Its attributes are those of the object, or of the module."""

    kind = ""
    args: tuple = ()
    state: object = None

    def __new__(cls, *args: object) -> "Stub":
        stub = super().__new__(cls)
        stub.args = args
        return stub

    def __setstate__(self, state: object) -> None:
        self.state = state

    def get(self, name: str, default: Any = None) -> Any:
        state = self.state if isinstance(self.state, dict) else {}
        of_module = [state.get(group) or {} for group in ("_modules", "_parameters", "_buffers")]
        for group in (state, *of_module):
            if name in group:
                return group[name]
        return default

    def __getitem__(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise KeyError(f"{self.kind}.{name}")
        return value

    @property
    def children(self) -> dict[str, "Stub"]:
        return self.get("_modules", {})


def _tensor(storage: torch.Tensor, offset: int, shape: tuple, strides: tuple, *_: object) -> torch.Tensor:
    tensor = storage.as_strided(shape, strides, offset)
    if tensor.numel() > max(storage.numel(), LARGEST_EXPANDED):
        raise InputError("it holds a tensor larger than its data")
    return tensor


def _first(value: object, *_: object) -> object:
    return value


def _encode(text: str, _: str) -> bytes:
    """How pickle's protocol 2 spells bytes."""
    return text.encode("latin-1")


KNOWN: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _encode,
} | {f"torch.{name}Storage": dtype for name, dtype in STORAGES.items()}
INERT_BUILTINS = {"set", "frozenset", "slice", "range", "xrange", "list", "dict", "tuple", "complex", "bytes"}


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.folder = archive.namelist()[0].partition("/")[0]
        self.storages: dict[str, torch.Tensor] = {}
        super().__init__(io.BytesIO(archive.read(f"{self.folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        known = KNOWN.get(f"{module}.{name}")
        if known is not None:
            # A fresh wrapper, since a pickle can set attributes on what it is handed.
            return known if isinstance(known, torch.dtype) else lambda *args: known(*args)
        builtin = module in ("builtins", "__builtin__") and name in INERT_BUILTINS
        if not builtin and module.partition(".")[0] not in EXPECTED:
            raise InputError(f"its pickle asks for {module}.{name}, which no model needs; nothing was run")
        return type(name, (Stub,), {"kind": name})

    def persistent_load(self, pid: tuple) -> torch.Tensor:
        _, dtype, key, *_ = pid
        if key not in self.storages:
            data = bytearray(self.archive.read(f"{self.folder}/data/{key}"))
            self.storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return self.storages[key]


def _open(data: bytes) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError("it is no model's file, or it is cut short") from error


def is_script(data: bytes) -> bool:
    """Whether `torch.jit.save` wrote it."""
    if not data.startswith(b"PK"):
        return False
    return any(name.partition("/")[2] == "constants.pkl" for name in _open(data).namelist())


def read_archive(data: bytes) -> Any:
    """The object that `torch.save` or `torch.jit.save` wrote."""
    archive = _open(data)
    if not any(name.endswith("/data.pkl") for name in archive.namelist()):
        raise InputError("it is a zip archive, but not PyTorch's; unpack it and give the model's own file")
    if sum(item.file_size for item in archive.infolist()) > LARGEST:
        raise InputError(f"it unpacks to more than {LARGEST // 2**30} GiB")
    try:
        return _InertUnpickler(archive).load()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # pickle documents that damage may raise anything
        raise InputError("the file is damaged; copy or download it again") from error
