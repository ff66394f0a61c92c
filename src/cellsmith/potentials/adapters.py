"""Outside models as potentials: batched PyTorch models, TorchSim models and ASE calculators.

They take batches of changing size, so the host waits for them at every step.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError, all_properties, compare_atoms
from ase.geometry import complete_cell
from torch import Tensor

from cellsmith.core.device import PRECISIONS, choose_device
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import Batch, OutsideResults, Status
from cellsmith.potentials.extras import Extras, atom_extras, same_extras, system_extras
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.potential import Potential, Term

OTHER_RESULTS = [name for name in all_properties if name not in ("energy", "forces", "stress")]


class Structures(NamedTuple):
    """What a batched PyTorch model is called with. The atoms of a structure are consecutive."""

    positions: Tensor  # [atoms, 3]
    numbers: Tensor  # [atoms]
    structure: Tensor  # [atoms]: the index of each atom's structure, ascending
    cells: Tensor  # [structures, 3, 3], a vector in each row
    pbc: Tensor  # [structures, 3]


class Outside(Term):
    """It asks for no list, since the model makes its own. `model` is another library's object."""

    on_device = False
    bytes_per_edge = 100_000  # a guess that suits e3nn models; the batch shrinks if memory runs out

    def __init__(self, model: Any, device: str | torch.device) -> None:
        self.model = model
        self.name = getattr(model, "__name__", type(model).__name__)
        self.device = choose_device(device, "double")

    def on_cpu(self) -> "Outside":
        if self.device.where.type != "cpu":
            raise InputError(f"{self.name} is on {self.device.where}, and only its maker can move it")
        return self

    def group(self, batch: Batch, slot: int) -> Hashable:
        """Structures of one group are computed together."""
        return None

    @abstractmethod
    def compute(self, batch: Batch, slots: list[int]) -> None:
        """Add to the results of these slots. If the model raises, nothing has been added."""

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
                    batch.status[slots[0]] = Status.REFUSED
                    batch.active[slots[0]] = False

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

    @property
    def precision(self) -> str | None:
        names = {dtype: name for name, dtype in PRECISIONS.items()}
        return names.get(self.dtype, str(self.dtype).removeprefix("torch."))

    def predict(self, structures: Structures, sources: list[Atoms]) -> dict[str, Tensor]:
        return self.model(structures)

    def _checked(self, out: object, batch: Batch, slots: list[int], atoms: int) -> dict[str, Tensor]:
        """The model's answer. Stress may be missing, and is then NaN, unless a cell moves."""
        answer = dict(out) if isinstance(out, dict) else {}
        shapes = {"energy": (len(slots),), "forces": (atoms, 3), "stress": (len(slots), 3, 3)}
        if answer.get("stress") is None and not batch.strained[slots].any():
            answer["stress"] = torch.full(shapes["stress"], torch.nan)
        for key, shape in shapes.items():
            if getattr(answer.get(key), "shape", None) != shape:
                raise InputError(f"{self.name} must return a dict whose {key!r} is a tensor of shape {shape}")
        if getattr(answer.get("energies"), "shape", None) == (atoms,):
            shapes["energies"] = (atoms,)
        return {key: answer[key].detach().to(self.device.where, torch.float64) for key in shapes}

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
        answer = self._checked(self.predict(structures, sources), batch, slots, len(rows))
        batch.energy[slots] += answer["energy"]
        batch.forces[rows] += answer["forces"]
        batch.virial[slots] += torch.where(volumes > 0, answer["stress"] * volumes, 0.0)
        if "energies" in answer:
            shares = answer["energies"].to("cpu", copy=True).split(sizes)
            for slot, energy, share in zip(slots, answer["energy"].tolist(), shares, strict=True):
                batch.outside_results[slot, self] = OutsideResults(energy, {"energies": share.numpy()})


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

    batched = False

    def __init__(self, calculator: Any) -> None:
        super().__init__(calculator, "cpu")

    @property
    def precision(self) -> None:
        """A calculator does not tell."""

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
        forces = torch.tensor(atoms.get_forces())
        energy = float(atoms.get_potential_energy())
        results = getattr(self.model, "results", {})
        if virial is None and "stress" in results:  # it came unasked
            virial = self._virial(atoms)
        others = {name: deepcopy(results[name]) for name in OTHER_RESULTS if name in results}
        batch.forces[rows] += forces
        batch.energy[slot] += energy
        batch.virial[slot] += torch.nan if virial is None else torch.tensor(virial)
        batch.outside_results[slot, self] = OutsideResults(energy, others)


def adapt(model: object) -> Potential:
    """A potential as it is, a `cellsmith.Calculator`'s own, or an adapter around another library's model."""
    own = getattr(model, "potential", model)
    if isinstance(own, Potential):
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
