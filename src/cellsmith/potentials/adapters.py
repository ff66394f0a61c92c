"""Outside models as potentials: batched PyTorch models, TorchSim models and ASE calculators.

They take batches of changing size, so the host waits for them at every step.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from ase.calculators.calculator import PropertyNotImplementedError
from ase.data import atomic_masses
from torch import Tensor

from cellsmith.core.device import choose_device
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import Batch, Potential, Status
from cellsmith.potentials.loading import load_model
from cellsmith.potentials.neighbours import Neighbours


class Structures(NamedTuple):
    """What a batched PyTorch model is called with. The atoms of a structure are consecutive."""

    positions: Tensor  # [atoms, 3]
    numbers: Tensor  # [atoms]
    structure: Tensor  # [atoms]: the index of each atom's structure, ascending
    cells: Tensor  # [structures, 3, 3], a vector in each row
    pbc: Tensor  # [structures, 3]


class Outside(Potential):
    on_device = False
    cutoff = 5.0  # of the list that finds overlaps and bonds; the model makes its own
    bytes_per_edge = 100_000  # a guess that suits e3nn models; the batch shrinks if memory runs out

    def __init__(self, model: Any, device: Any) -> None:
        self.model, self.name = model, getattr(model, "__name__", type(model).__name__)
        self.device = choose_device(device, "double")

    def group(self, batch: Batch, slot: int) -> Hashable:
        """Structures of one group are computed together."""
        return None

    @abstractmethod
    def compute(self, batch: Batch, slots: list[int]) -> None: ...

    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        def attempt(slots: list[int]) -> None:
            """When the model raises, halve the batch until the structure at fault is alone."""
            try:
                self.compute(batch, slots)
            except (InputError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if len(slots) > 1:
                    attempt(slots[::2])
                    attempt(slots[1::2])
                else:
                    batch.reasons[slots[0]] = f"{self.name} raised {type(error).__name__}: {error}"
                    batch.status[slots[0]], batch.active[slots[0]] = Status.REFUSED, False

        def call() -> None:
            groups = defaultdict(list)
            for slot in batch.active.nonzero()[:, 0].tolist():
                groups[self.group(batch, slot)].append(slot)
            for slots in groups.values():
                attempt(slots)

        return call


class TorchModel(Outside):
    """`model(structures)` returns a dict of energy [n], forces [atoms, 3] and stress [n, 3, 3]."""

    def __init__(self, model: Any) -> None:
        first = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
        super().__init__(model, getattr(model, "device", "cpu" if first is None else first.device))
        self.dtype = getattr(model, "dtype", torch.float64 if first is None else first.dtype)

    def predict(self, structures: Structures) -> dict[str, Tensor]:
        return self.model(structures)

    def compute(self, batch: Batch, slots: list[int]) -> None:
        where, starts, sizes = self.device.where, batch.start[slots].tolist(), batch.size[slots]
        spans = zip(starts, sizes.tolist(), strict=True)
        rows = torch.cat([torch.arange(start, start + size) for start, size in spans]).to(where)
        structures = Structures(
            batch.positions[rows].to(self.dtype),
            batch.numbers[rows],
            torch.repeat_interleave(sizes),
            batch.cell[slots].to(self.dtype),
            torch.tensor(np.array([batch.sources[slot].pbc for slot in slots]), device=where),
        )
        out = self.predict(structures)
        shapes = {"energy": (len(slots),), "forces": (len(rows), 3), "stress": (len(slots), 3, 3)}
        if isinstance(out, dict) and "stress" not in out and not batch.strained[slots].any():
            out = out | {"stress": torch.full(shapes["stress"], torch.nan)}
        for key, shape in shapes.items():
            if not isinstance(out, dict) or getattr(out.get(key), "shape", None) != shape:
                raise InputError(f"{self.name} must return a dict whose {key!r} is a tensor of shape {shape}")
        energy, forces, stress = (out[key].detach().to(where, torch.float64) for key in shapes)
        batch.energy[slots], batch.forces[rows] = energy, forces
        batch.virial[slots] = stress * batch.cell[slots].det().abs()[:, None, None]


class TorchSimModel(TorchModel):
    def group(self, batch: Batch, slot: int) -> Hashable:
        return tuple(batch.sources[slot].pbc)  # a SimState has one periodicity

    def predict(self, structures: Structures) -> dict[str, Tensor]:
        from torch_sim import SimState

        state = SimState(
            positions=structures.positions,
            masses=structures.positions.new_tensor(atomic_masses)[structures.numbers],
            cell=structures.cells.mT,
            pbc=structures.pbc[0],
            atomic_numbers=structures.numbers,
            system_idx=structures.structure,
        )
        return self.model(state)


class AseCalculator(Outside):
    """One structure at a time, with its own info and arrays, such as charge and initial magnetic moments."""

    def __init__(self, calculator: Any) -> None:
        super().__init__(calculator, "cpu")

    def group(self, batch: Batch, slot: int) -> Hashable:
        return slot

    def compute(self, batch: Batch, slots: list[int]) -> None:
        (slot,), atoms = slots, batch.sources[slots[0]].copy()
        rows = slice(batch.start[slot], batch.start[slot] + len(atoms))
        atoms.set_constraint()
        atoms.cell, atoms.positions = batch.cell[slot].numpy(), batch.positions[rows].numpy()
        atoms.calc, virial = self.model, np.zeros((3, 3))
        try:
            if atoms.cell.rank == 3:
                virial = atoms.get_stress(voigt=False) * atoms.cell.volume
        except PropertyNotImplementedError:
            if batch.strained[slot]:
                raise InputError(
                    f"{self.name} gives no stress, so the cell cannot move; use cell='fixed'"
                ) from None
            virial = np.full((3, 3), np.nan)
        batch.virial[slot], batch.forces[rows] = torch.tensor(virial), torch.tensor(atoms.get_forces())
        batch.energy[slot] = float(atoms.get_potential_energy())


def _adapt(model: Any) -> Potential:
    if isinstance(own := getattr(model, "potential", model), Potential):
        return own
    if hasattr(model, "get_forces") and not hasattr(model, "positions"):
        return AseCalculator(model)
    if any(kind.__module__.startswith("torch_sim.") for kind in type(model).__mro__):
        return TorchSimModel(model)
    if callable(model):
        return TorchModel(model)
    raise InputError(
        f"a {type(model).__name__} is not a model; give a name, the result of load_model, "
        "an ASE calculator, a TorchSim model or a batched PyTorch model"
    )


def _refuse_conflicts(
    potential: Potential, device: str | torch.device | None, precision: str | None, head: str | None
) -> None:
    """An object has its device, precision and head already. A value that is given must agree."""

    def refuse(option: str, value: object, fact: str) -> NoReturn:
        raise InputError(
            f"{option}={value!r} cannot be honoured: {potential.name} {fact}. "
            f"Choose the {option} where the model is made, or give the model by its name or file"
        )

    opaque = isinstance(potential, AseCalculator)
    if device is not None and str(device).strip().lower() != "auto":
        if opaque:
            refuse("device", device, "is an ASE calculator, which has its own")
        if choose_device(device).where != potential.device.where:
            refuse("device", device, f"is on {potential.device.where}")
    if precision is not None:
        if opaque:
            refuse("precision", precision, "is an ASE calculator, which has its own")
        dtype = potential.dtype if isinstance(potential, TorchModel) else potential.device.dtype
        if choose_device("cpu", precision).dtype != dtype:
            refuse("precision", precision, f"computes in {str(dtype).removeprefix('torch.')}")
    if head is not None:
        own = potential.describe().get("head")
        if own is None:
            refuse("head", head, "has no heads that cellsmith can choose from")
        if str(head).lower() != own.lower():
            refuse("head", head, f"was loaded with the head {own}")


def as_potential(
    model: Any,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
) -> Potential:
    """Whatever `relax` takes as a model. A name or a file is loaded, by default in single precision."""
    if isinstance(model, str | Path):
        return load_model(model, device, "single" if precision is None else precision, head)
    potential = _adapt(model)
    _refuse_conflicts(potential, device, precision, head)
    return potential
