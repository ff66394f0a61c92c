"""A polycrystal's labels are its grains. Each belongs to a phase, whose crystal it turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.cell import MOST_PHASES
from cellsmith.voxels.labels import count_labels
from cellsmith.voxels.physics.phases import Material, label_name, parse_material

ONLY_PHASE = 1  # of all grains, where a file names none
NO_GRAIN = 0  # the usual label of pores
SHOWN_GRAINS = 5  # in a message


class Grain(NamedTuple):
    phase: int
    euler: tuple[float, ...]  # Bunge's phi1, Phi and phi2 in degrees; NaN where they are not known


class NamedPhase(NamedTuple):
    name: str
    constants: Mapping[str, object] | None  # as `parse_material` takes them


def check_grain_count(count: int) -> None:
    if count > MOST_PHASES:
        raise InputError(
            f"it has more than {MOST_PHASES:,} grains, which is the limit; segment or merge them"
        )


def _listed(labels: Sequence[int]) -> str:
    shown = ", ".join(map(label_name, labels[:SHOWN_GRAINS]))
    return shown if len(labels) <= SHOWN_GRAINS else f"{shown} and {len(labels) - SHOWN_GRAINS} more"


@dataclass(frozen=True)
class Grains:
    by_label: Mapping[int, Grain]
    own_phases: Mapping[int, NamedPhase] = field(default_factory=dict)  # those that the file describes
    counted: bool = False  # whether the file has no labels, so that its rows were counted from 1

    def check_count(self, labels: np.ndarray) -> None:
        """A row too many, such as one for label 0, would give each grain its neighbour's angles."""
        last = len(self.by_label)
        if self.counted and not (labels == last).any():
            raise InputError(
                f"the table has {last} rows, and the image no grain {last}; add the column grain"
            )

    def _name(self, phase: int) -> str:
        return f"{phase} ({self.own_phases[phase].name})" if phase in self.own_phases else str(phase)

    def _crystal(self, phase: int, given: Mapping[int, Material]) -> Material:
        if phase in given:
            if given[phase].euler is not None:
                raise InputError(f"phase {phase} takes no orientation, as each of its grains has its own")
            return given[phase]
        constants = self.own_phases[phase].constants if phase in self.own_phases else None
        if constants is None:
            raise InputError(
                f"the grains of phase {self._name(phase)} need a material; give --phase {phase}:..."
            )
        try:
            return parse_material(constants)
        except InputError as error:
            raise InputError(f"phase {self._name(phase)}: {error}") from error

    def phases(self, labels: np.ndarray, given: Mapping[int, Material]) -> dict[int, Material]:
        """For each label in the image. One that is no grain, such as the pores', is its own phase."""
        present = count_labels(labels)[0].tolist()
        of_grains = {grain.phase for grain in self.by_label.values()}
        grains = {label: self.by_label[label] for label in present if label in self.by_label}
        in_image = sorted({grain.phase for grain in grains.values()})
        crystals = {phase: self._crystal(phase, given) for phase in in_image}
        materials = {label: given[label] for label in given.keys() - of_grains - self.by_label.keys()}
        unused = sorted(given.keys() - of_grains - materials.keys())
        if unused:
            known = ", ".join(map(self._name, sorted(of_grains)[:SHOWN_GRAINS]))
            raise InputError(f"no grain belongs to phase {_listed(unused)}; the grains' phases are {known}")
        for label, (phase, euler) in grains.items():
            if not crystals[phase].anisotropic:
                materials[label] = crystals[phase]
            elif all(map(math.isfinite, euler)):
                materials[label] = crystals[phase].oriented(euler)
        missing = [label for label in present if label not in materials]
        if missing:
            remedy = "; if it is the pores, give --phase 0:void" if missing == [NO_GRAIN] else ""
            raise InputError(f"no orientation is given for grain {_listed(missing)}{remedy}")
        return dict(sorted(materials.items()))
