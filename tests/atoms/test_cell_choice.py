"""Which cells move, and along which directions."""

import itertools

import ase.io
import networkx
import numpy as np
import pytest
from ase import Atoms
from ase.build import (
    add_adsorbate,
    bcc100,
    bcc110,
    bulk,
    diamond100,
    fcc111,
    fcc211,
    graphene,
    molecule,
    mx2,
    nanotube,
    surface,
)
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from ase.spacegroup import crystal
from ase.units import GPa
from support import data
from support.structures import attached, crystals, scattered

import cellsmith
from cellsmith.atoms.relax import method
from cellsmith.atoms.space.contacts import connect, find_contacts
from cellsmith.potentials.neighbours import search_lattice

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


def decisions(structures, **options):
    """Of a run of no steps, with a potential that takes every element and reaches every atom."""
    results = cellsmith.relax(structures, cellsmith.Morse(r0=2.7, device="cpu"), steps=0, **options)
    return [a.info.get("reason") or ("free" if a.info["cell_relaxed"] else "fixed") for a in results]


def periodic(atoms):
    atoms.pbc = True
    return atoms


def disguised(atoms, seed):
    """The same structure in another basis, turned, shifted, and with its atoms in other images."""
    rng, other = np.random.default_rng(seed), atoms[np.random.default_rng(seed).permutation(len(atoms))]
    shears = np.tril(rng.integers(-2, 3, (3, 3)), -1), np.triu(rng.integers(-1, 2, (3, 3)), 1)
    other.set_cell((np.eye(3) + shears[0]) @ (np.eye(3) + shears[1]) @ atoms.cell[rng.permutation(3)])
    other.positions += rng.normal(0, 5, 3) + rng.integers(-2, 3, (len(atoms), 3)) @ atoms.cell
    other.rotate(rng.uniform(0, 180), rng.normal(size=3), rotate_cell=True)
    return other


def in_vacuum():
    covered = fcc111("Pt", (3, 3, 3))
    add_adsorbate(covered, molecule("CH3CH2OH"), 3.2, "ontop")
    magnesia = surface(bulk("MgO", "rocksalt", a=4.2, cubic=True), (1, 0, 0), 2)
    slabs = [
        fcc111("Cu", (1, 1, 4)),
        fcc111("Ca", (2, 2, 3)),
        bcc110("Na", (1, 2, 3)),
        fcc211("Ni", (3, 2, 3)),
    ]
    slabs += [
        bcc100("Ba", (1, 1, 4)),
        diamond100("Si", (1, 1, 6)),
        graphene(vacuum=1) * (4, 4, 1),
        magnesia,
        covered,
    ]
    for slab in slabs:
        slab.center(vacuum=2.5, axis=2)
    tubes = [nanotube(6, 0, vacuum=2.5), nanotube(10, 10, vacuum=2.5)]
    boxed = [molecule(name, vacuum=2.5) for name in ("H2O", "CO", "C6H6", "C60", "NaCl")]
    wide = [mx2("MoS2", vacuum=6), Atoms("Fe", cell=[12, 12, 12]), molecule("CH4", cell=[20, 20, 20])]
    return [periodic(atoms) for atoms in slabs + tubes + boxed + wide]


def in_bulk():
    cubic = [90, 90, 90]
    dry_ice = crystal("CO", [(0, 0, 0), (0.1185,) * 3], spacegroup=205, cellpar=[5.62] * 3 + cubic)
    sites = [(0.25, 0.5, 0), (0.14, 0.14, 0.44)]
    sodalite = crystal("SiO", sites, spacegroup=217, cellpar=[8.9] * 3 + cubic)
    layers = [periodic(graphene(vacuum=half)) for half in (1.7, 2.1)] + [periodic(mx2("MoS2", vacuum=2))]
    open_metals = [bulk("Cs"), bulk("Xe"), bulk("Ba") * 3]
    return [*crystals(6), dry_ice, sodalite, periodic(molecule("CH4", vacuum=1.5)), *layers, *open_metals]


@pytest.mark.parametrize(("make", "expected"), [(in_vacuum, "fixed"), (in_bulk, "free")])
def test_auto_in_every_basis(make, expected):
    structures = make()
    structures += [disguised(atoms, (seed, n)) for seed in range(4) for n, atoms in enumerate(structures)]
    wrong = {
        (str(a.symbols), d) for a, d in zip(structures, decisions(structures), strict=True) if d != expected
    }
    assert not wrong


@pytest.mark.parametrize("volume", [40, 60, 100])
def test_loose_random_crystals_are_free_and_never_fixed(volume):
    found = decisions(scattered(200, volume, closest=1.6, seed=volume))
    assert found.count("free") >= 185
    assert all(decision == "free" or "--cell" in decision for decision in found)


def test_small_things_in_vacuum_need_no_exact_symmetry():
    thin = fcc111("Cu", (1, 1, 4), vacuum=3)
    covered = fcc111("Pt", (2, 2, 3))
    add_adsorbate(covered, molecule("CH3O"), 2.0, "fcc")
    covered.center(vacuum=3, axis=2)
    lopsided = molecule("H2COH", vacuum=3)
    uneven = mx2("MoS2", vacuum=6)
    for atoms, amplitude in [(thin, 0.03), (covered, 0.1), (lopsided, 0.03), (uneven, 0.2)]:
        atoms.rattle(amplitude)
    assert decisions([periodic(atoms) for atoms in (thin, covered, lopsided, uneven)]) == 4 * ["fixed"]


def test_the_quick_test_never_contradicts_the_graph(monkeypatch):
    structures = [a for volume in (12, 25, 50) for a in scattered(60, volume, closest=1.0, seed=volume)]
    quick = decisions(structures)
    monkeypatch.setattr(method, "MOST_QUICK_ATOMS", 0)
    assert quick == decisions(structures)


def test_public_structures():
    assert set(decisions(data("wbm-500.extxyz"))) == {"free"}
    hard = ase.io.read(data("hard.extxyz"), ":")
    for atoms in hard:
        atoms.set_constraint()
    slabs = [atoms.info["kind"] == "slabs" or atoms.info["id"] == "MoS2" for atoms in hard]  # a monolayer
    expected = ["fixed" if slab else "free" for slab in slabs]
    assert decisions(hard + [disguised(atoms, n) for n, atoms in enumerate(hard)]) == 2 * expected
    names = ("ads_pyridine_Pt111_12A", "Cu111_15A_other_basis", "relaxed_bulk_then_called_slab")
    assert decisions([data(f"faults/{name}.extxyz") for name in names]) == 4 * ["fixed"] + ["free"]


@pytest.mark.parametrize("seed", range(8))
def test_the_graph_against_ase_and_networkx(seed):
    """In 5 x 5 x 5 cells, a piece that is periodic in d directions is 5^d times as large."""
    (atoms,) = scattered(1, volume=25, closest=0.5, seed=seed)
    atoms.pbc = np.random.default_rng(seed).random(3) < 0.9
    lattice = search_lattice(atoms.cell.array, atoms.pbc)
    for cutoff in (2.4, 3.2, 4.0):
        contacts = find_contacts(atoms.positions, lattice, cutoff)
        i, j, shifts, lengths = neighbor_list("ijSd", atoms, cutoff)
        np.testing.assert_allclose(np.sort(np.repeat(contacts.length, 2)), np.sort(lengths))
        graph = networkx.empty_graph(itertools.product(range(len(atoms)), *[range(5)] * 3))
        for cell in np.ndindex(5, 5, 5):
            graph.add_edges_from(
                ((a, *cell), (b, *(s + cell) % 5)) for a, b, s in zip(i, j, shifts, strict=True)
            )
        pieces = [networkx.node_connected_component(graph, (a, 0, 0, 0)) for a in range(len(atoms))]
        ranks = [round(np.log(len(piece) / len({node[0] for node in piece})) / np.log(5)) for piece in pieces]
        found = connect(contacts, len(atoms), lattice)
        assert found.pieces == len({min(piece)[0] for piece in pieces})
        assert max(ranks) <= len(found.directions) <= sum(ranks)


def test_what_is_ambiguous_asks_for_the_option():
    pair = molecule("H2O") + molecule("NH3")
    pair.positions[3:, 0] += 5.2
    pair.center(vacuum=2.6)
    doubtful = [
        fcc111("Cu", (1, 1, 3), vacuum=2.25),
        mx2("MoS2", vacuum=2.5),
        pair,
        bulk("Cu", a=11, cubic=True),
    ]
    doubtful = [periodic(atoms) for atoms in doubtful]
    assert all("--cell" in reason for reason in decisions(doubtful))
    assert decisions(doubtful[:3], cell="free") == 3 * ["free"]
    assert decisions(doubtful, cell="fixed") == 4 * ["fixed"]


@pytest.mark.parametrize("suffix", [".extxyz", ".traj"])
def test_a_result_keeps_its_decision_and_what_is_cut_from_it_does_not(model, tmp_path, suffix):
    sheet = periodic(graphene(vacuum=2.6))
    (freed,) = cellsmith.relax(sheet, model, cell="free", steps=1)
    ase.io.write(tmp_path / f"freed{suffix}", cellsmith.evaluate(freed, model))
    (copper,) = cellsmith.relax(bulk("Cu", cubic=True), model)
    slab = copper * (1, 1, 2)
    slab.center(vacuum=2.5, axis=2)
    assert decisions([sheet, freed, tmp_path / f"freed{suffix}", slab]) == ["fixed", "free", "free", "fixed"]
    (held,) = cellsmith.relax(bulk("Cu"), model, cell="fixed")
    assert decisions(held) == ["free"]


def test_atoms_with_no_neighbour_are_no_converged_crystal(model):
    (sparse,) = cellsmith.relax(bulk("Cu", a=7.5), model, cell="free")
    assert sparse.info["status"] == "failed" and "no neighbour" in sparse.info["reason"]
    assert cellsmith.relax(bulk("Cu", a=7.5), model)[0].info["status"] == "failed"
    assert cellsmith.relax(Atoms("Cu", cell=[12] * 3, pbc=True), model)[0].info["status"] == "converged"


def relaxed_by_ase(atoms, calculator, **options):
    atoms = attached(atoms, calculator)
    assert BFGS(FrechetCellFilter(atoms, **options), logfile=None).run(fmax=1e-3, steps=200)
    return atoms


def test_a_pressure_moves_the_cell_of_a_crystal_with_a_fixed_atom(model, sevenn):
    atoms = bulk("MgO", "rocksalt", a=4.25)
    atoms.set_constraint(FixAtoms([0]))
    (ours,) = cellsmith.relax(atoms, model, pressure_gpa=50, fmax=1e-3)
    theirs = relaxed_by_ase(atoms, sevenn, scalar_pressure=50 * GPa)
    assert ours.get_volume() == pytest.approx(theirs.get_volume(), abs=2e-3)
    assert ours.info["enthalpy"] == pytest.approx(
        FrechetCellFilter(theirs, scalar_pressure=50 * GPa).get_potential_energy(force_consistent=False),
        abs=1e-4,
    )
    assert ours.info["volume_change"] == pytest.approx(theirs.get_volume() / atoms.get_volume() - 1, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["precon", "fire"])
def test_a_sheet_relaxes_in_its_plane(model, optimizer):
    boxed = periodic(mx2("MoS2", a=3.3, vacuum=8))
    theirs = relaxed_by_ase(boxed, cellsmith.Calculator(model), mask=(1, 1, 0, 0, 0, 1))
    bare, turned = mx2("MoS2", a=3.3), boxed.copy()
    turned.rotate(40, (1, 2, 0), rotate_cell=True)
    for structures, option in [
        ([boxed, bare], {"strain_mask": (1, 1, 0, 0, 0, 1)}),
        ([boxed, bare, turned], {"strain_mask": (1, 1, 1, 1, 1, 1)}),
        ([boxed, bare, turned], {"hydrostatic_strain": True}),
        ([bare], {"cell": "free"}),
    ]:
        results = cellsmith.relax(structures, model, optimizer=optimizer, fmax=2e-3, **option)
        for start, ours in zip(structures, results, strict=True):
            np.testing.assert_allclose(ours.cell.lengths()[:2], theirs.cell.lengths()[:2], atol=1e-3)
            np.testing.assert_allclose(ours.cell[2], start.cell[2], atol=1e-9)
            assert ours.info["volume_change"] == pytest.approx(
                theirs.cell.volume / boxed.cell.volume - 1, abs=1e-3
            )


def test_a_wire_relaxes_along_its_axis_and_a_sheet_keeps_its_area(model):
    boxed, bare = periodic(nanotube(4, 4, bond=1.5, vacuum=5)), nanotube(4, 4, bond=1.5)
    theirs = relaxed_by_ase(boxed, cellsmith.Calculator(model), mask=(0, 0, 1, 0, 0, 0))
    results = cellsmith.relax([boxed, bare], model, hydrostatic_strain=True, fmax=2e-3)
    for start, ours in zip([boxed, bare], results, strict=True):
        np.testing.assert_allclose(ours.cell, [*start.cell[:2], theirs.cell[2]], atol=1e-3)
    sheet = periodic(graphene(vacuum=6))
    sheet.set_cell(sheet.cell @ np.diag([1.05, 0.95, 1]), scale_atoms=True)
    (ours,) = cellsmith.relax(sheet, model, constant_volume=True, fmax=2e-3)
    assert ours.cell.angles()[2] == pytest.approx(120, abs=0.05)
    assert (ours.cell.area(2), ours.cell[2, 2]) == pytest.approx((sheet.cell.area(2), 12))


@pytest.mark.parametrize(
    ("atoms", "option", "reason"),
    [
        (molecule("H2O"), {"pressure_gpa": 1}, "periodic in no direction"),
        (molecule("H2O", vacuum=5, pbc=True), {"hydrostatic_strain": True}, "--cell free"),
        (graphene(), {"pressure_gpa": 1}, "needs three cell vectors"),
        (graphene(vacuum=5), {"strain_mask": (0, 0, 1, 0, 0, 0)}, "leaves no strain"),
        (nanotube(4, 4), {"constant_volume": True}, "leaves no strain"),
    ],
)
def test_a_cell_option_with_nothing_to_act_on_fails(atoms, option, reason):
    assert reason in decisions(atoms, **option)[0]


@pytest.mark.parametrize("older", [False, True])
def test_a_slab_that_is_carved_from_a_relaxed_crystal_keeps_its_cell(older, model, tmp_path):
    (crystal,) = cellsmith.relax(bulk("Pt", cubic=True) * (1, 1, 6), model)
    slab = crystal[crystal.positions[:, 2] < 7]
    if older:
        del slab.info["cellsmith_atoms"]
    ase.io.write(tmp_path / "slab.extxyz", slab)
    (result,) = cellsmith.relax(tmp_path / "slab.extxyz", model)
    assert crystal.info["cell_relaxed"] and not result.info["cell_relaxed"]
    np.testing.assert_allclose(result.cell, crystal.cell)


def after(atoms, **options):
    return cellsmith.relax(atoms, cellsmith.Morse(r0=2.7, device="cpu"), steps=0, **options)[0]


def test_a_cell_that_was_fixed_stays_so_unless_it_is_plainly_bulk():
    doubtful = periodic(fcc111("Cu", (1, 1, 3), vacuum=2.25))
    slab = periodic(fcc111("Cu", (1, 1, 3), vacuum=6))
    freed = [after(atoms, cell="free") for atoms in (doubtful, slab, bulk("Cu"))]
    held = [after(atoms, cell="fixed") for atoms in (doubtful, *freed)]
    assert decisions(freed) == 3 * ["free"]
    assert decisions(held) == 3 * ["fixed"] + ["free"]
    assert decisions(after(held[0])) == ["fixed"]


def test_a_distorted_sheet_and_a_molecule_between_slabs_are_not_freed():
    squeezed = periodic(graphene(vacuum=3))
    squeezed.set_distance(0, 1, 0.9)
    slab = periodic(fcc111("Pt", (2, 2, 3), vacuum=4.5))
    slab += Atoms("H2", [(0, 0, 0), (0.74, 0, 0)])
    assert all("--cell" in reason for reason in decisions([squeezed, slab]))


def test_a_gap_that_closes_in_a_fixed_cell_is_still_vacuum():
    held = after(periodic(fcc111("Cu", (1, 1, 3), vacuum=2.25)), cell="fixed")
    held.positions[:, 2] *= 1.3
    unknown = Atoms(held.numbers, held.positions, cell=held.cell, pbc=True)
    assert decisions([held, unknown]) == ["fixed", "free"]


def test_a_sheet_that_was_freed_in_its_plane_is_no_bulk_crystal():
    options = {"cell": "free", "strain_mask": (1, 1, 0, 0, 0, 1)}
    sheet = after(periodic(graphene(vacuum=3)), **options)
    assert decisions([sheet, after(bulk("Cu"), **options)]) == ["fixed", "free"]
    (result,) = cellsmith.elastic(sheet, cellsmith.Morse(r0=1.42, device="cpu"))
    assert "no bulk crystal" in result.atoms.info["reason"]
