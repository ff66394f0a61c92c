"""Outside models as potentials: batched PyTorch models, TorchSim models and ASE calculators.

They take batches of changing size, so the host waits for them at every step.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError, all_properties, compare_atoms
from ase.geometry import complete_cell
from torch import Tensor

from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import Batch, Potential, Status
from cellsmith.potentials.extras import Extras, atom_extras, same_extras, system_extras
from cellsmith.potentials.loading import load_model
from cellsmith.potentials.neighbours import Neighbours

OTHER_RESULTS = [name for name in all_properties if name not in ("energy", "forces", "stress")]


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


def _whole_cell(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """The same lattice with a positive determinant, which models take for the volume.

    A sheet or wire that lacks a vector gets one of unit length, so that it has a stress.
    """
    cell = complete_cell(cell) if pbc.any() else cell
    return -cell if np.linalg.det(cell) < 0 else cell


class TorchModel(Outside):
    """`model(structures)` returns a dict of energy [n], forces [atoms, 3] and stress [n, 3, 3]."""

    def __init__(self, model: Any) -> None:
        first = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
        super().__init__(model, getattr(model, "device", "cpu" if first is None else first.device))
        self.dtype = getattr(model, "dtype", torch.float64 if first is None else first.dtype)

    def predict(self, structures: Structures, sources: list[Atoms]) -> dict[str, Tensor]:
        return self.model(structures)

    def compute(self, batch: Batch, slots: list[int]) -> None:
        where = self.device.where
        sources = [batch.sources[slot] for slot in slots]
        sizes = [len(atoms) for atoms in sources]
        spans = zip(batch.start[slots].tolist(), sizes, strict=True)
        rows = torch.cat([torch.arange(start, start + size) for start, size in spans]).to(where)
        pbc = np.array([atoms.pbc for atoms in sources])
        cells = self.device.tensor(np.array(list(map(_whole_cell, batch.cell[slots].cpu().numpy(), pbc))))
        volumes = cells.det()[:, None, None]
        structures = Structures(
            batch.positions[rows].to(self.dtype),
            batch.numbers[rows],
            torch.repeat_interleave(batch.size[slots]),
            cells.to(self.dtype),
            torch.tensor(pbc, device=where),
        )
        out = self.predict(structures, sources)
        shapes = {"energy": (len(slots),), "forces": (len(rows), 3), "stress": (len(slots), 3, 3)}
        if isinstance(out, dict) and out.get("stress") is None and not batch.strained[slots].any():
            out = out | {"stress": torch.full(shapes["stress"], torch.nan)}
        for key, shape in shapes.items():
            if not isinstance(out, dict) or getattr(out.get(key), "shape", None) != shape:
                raise InputError(f"{self.name} must return a dict whose {key!r} is a tensor of shape {shape}")
        energy, forces, stress = (out[key].detach().to(where, torch.float64) for key in shapes)
        batch.energy[slots] = energy
        batch.forces[rows] = forces
        batch.virial[slots] = torch.where(volumes > 0, stress * volumes, 0.0)
        if getattr(out.get("energies"), "shape", None) == (len(rows),):
            shares = out["energies"].detach().to("cpu", torch.float64, copy=True).split(sizes)
            for slot, share in zip(slots, shares, strict=True):
                batch.extras[slot] = {"energies": share.numpy()}


class TorchSimModel(TorchModel):
    def group(self, batch: Batch, slot: int) -> Hashable:
        """The structures of a SimState have one periodicity, and the same extras: no value is made up."""
        atoms = batch.sources[slot]
        of_system = frozenset((name, values.shape) for name, values in system_extras(atoms).items())
        of_atoms = frozenset((name, values.shape[1:]) for name, values in atom_extras(atoms).items())
        return tuple(atoms.pbc), of_system, of_atoms

    def predict(self, structures: Structures, sources: list[Atoms]) -> dict[str, Tensor]:
        from torch_sim import SimState

        tensor = structures.positions.new_tensor
        reserved = {*dir(SimState), *(field.name for field in fields(SimState))}

        def gather(extras: list[Extras], join: Callable[[list[np.ndarray]], np.ndarray]) -> dict[str, Tensor]:
            names = extras[0].keys() - reserved
            return {name: tensor(join([own[name] for own in extras])) for name in names}

        state = SimState(
            positions=structures.positions,
            masses=tensor(np.concatenate([atoms.get_masses() for atoms in sources])),
            cell=structures.cells.mT,
            pbc=structures.pbc[0],
            atomic_numbers=structures.numbers,
            system_idx=structures.structure,
            _system_extras=gather([system_extras(atoms) for atoms in sources], np.stack),
            _atom_extras=gather([atom_extras(atoms) for atoms in sources], np.concatenate),
        )
        return self.model(state)


class AseCalculator(Outside):
    """One structure at a time, with its own info and arrays, such as charge and initial magnetic moments."""

    def __init__(self, calculator: Any) -> None:
        super().__init__(calculator, "cpu")

    def group(self, batch: Batch, slot: int) -> Hashable:
        return slot

    def _forget_twin(self, atoms: Atoms) -> None:
        """ASE would answer from its cache for a structure that differs from the last in its charge alone."""
        last = getattr(self.model, "atoms", None)
        if isinstance(last, Atoms) and not same_extras(last, atoms) and not compare_atoms(last, atoms):
            self.model.atoms = None

    def _virial(self, atoms: Atoms) -> np.ndarray | None:
        try:
            return atoms.get_stress(voigt=False) * atoms.cell.volume
        except PropertyNotImplementedError:
            return None

    def compute(self, batch: Batch, slots: list[int]) -> None:
        (slot,) = slots
        atoms = batch.sources[slot].copy()
        rows = slice(batch.start[slot], batch.start[slot] + len(atoms))
        strained = bool(batch.strained[slot])
        cell = batch.cell[slot].numpy()
        atoms.set_constraint()
        atoms.cell = complete_cell(cell) if strained else cell
        atoms.positions = batch.positions[rows].numpy()
        self._forget_twin(atoms)
        atoms.calc = self.model
        # Stress goes first, since a calculator that is asked for it later may start over.
        virial = np.zeros((3, 3)) if atoms.cell.rank < 3 else None
        if virial is None and (strained or (batch.reports_stress and atoms.pbc.any())):
            virial = self._virial(atoms)
        if virial is None and strained:
            raise InputError(f"{self.name} gives no stress, so the cell cannot move; use cell='fixed'")
        batch.forces[rows] = torch.tensor(atoms.get_forces())
        batch.energy[slot] = float(atoms.get_potential_energy())
        results = getattr(self.model, "results", {})
        if virial is None and "stress" in results:  # it came unasked
            virial = self._virial(atoms)
        batch.virial[slot] = torch.nan if virial is None else torch.tensor(virial)
        batch.extras[slot] = {name: deepcopy(results[name]) for name in OTHER_RESULTS if name in results}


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
    potential: Potential, device: str | torch.device | Device | None, precision: str | None, head: str | None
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
    device: str | torch.device | Device | None = None,
    precision: str | None = None,
    head: str | None = None,
) -> Potential:
    """Whatever `relax` takes as a model. A name or a file is loaded, by default in single precision."""
    if isinstance(model, str | Path):
        return load_model(model, device, "single" if precision is None else precision, head)
    potential = _adapt(model)
    _refuse_conflicts(potential, device, precision, head)
    return potential
