"""The families of checkpoints, and the one place that tells them apart."""

from typing import Protocol

from cellsmith.core.errors import InputError
from cellsmith.potentials.checkpoints.mace import MaceReader
from cellsmith.potentials.checkpoints.nequix import NequixReader
from cellsmith.potentials.checkpoints.sevennet import SevenNetReader
from cellsmith.potentials.checkpoints.unpickle import Stub, read_archive
from cellsmith.potentials.engine.network import Network


class CheckpointReader(Protocol):
    """Of one file. No code in it is run, and its makers' package is not imported."""

    package: str  # that of the makers, by the name that Python imports

    def heads(self) -> list[str]:
        """Their names, if it has any."""

    def read(self, head: int) -> Network: ...


def reader_for(data: bytes) -> CheckpointReader:
    if data.startswith(b"{"):
        return NequixReader(data)
    checkpoint = read_archive(data)
    if isinstance(checkpoint, Stub):
        return MaceReader(checkpoint)
    if isinstance(checkpoint, dict) and {"config", "model_state_dict"} <= checkpoint.keys():
        return SevenNetReader(checkpoint["config"], checkpoint["model_state_dict"])
    raise InputError("it is neither a SevenNet checkpoint nor a whole MACE (.model) or Nequix (.nqx) model")
