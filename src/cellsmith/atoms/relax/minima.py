"""What the result of a search for a minimum says of itself."""

from ase import Atoms

from cellsmith.atoms.driver.method import Ended
from cellsmith.atoms.relax.problem import Posed
from cellsmith.atoms.space.space_group import space_group
from cellsmith.atoms.space.vacuum import Kind

SYMMETRY_TOLERANCE = 0.02  # A. Atoms that have settled are well within that of their places


def describe_minima(structures: list[Atoms], ended: Ended[Posed]) -> None:
    escapes = ended.by_slot("saddles.left").tolist()
    first_values = ended.by_slot("saddles.first_value").tolist()
    for n, atoms in enumerate(structures):
        info = atoms.info
        info["is_minimum"] = info["status"] == "converged"
        info["saddles_escaped"] = escapes[n]
        info["energy_gain"] = first_values[n] - info["enthalpy"] if escapes[n] else 0.0
        if ended.entries[n].preparation.freedom.kind is Kind.VACUUM:
            continue
        for key, structure in (("space_group_before", ended.entries[n].atoms), ("space_group_after", atoms)):
            group = space_group(structure, SYMMETRY_TOLERANCE)
            if group:
                info[key] = group.international
