"""Pairs of ends for neb.py, not yet relaxed. Tuning saw all but `unseen`."""

import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bcc110, bulk, fcc100, fcc110, fcc111, graphene, hcp0001, molecule
from ase.constraints import FixAtoms
from ase.spacegroup import crystal


def vacancy(host, element=None, shell=0):
    """An atom moves into the empty site of its neighbour. `shell` counts their distinct distances."""
    sites = np.flatnonzero(host.symbols == (element or host[0].symbol))
    hole = sites[0]
    vectors = host.get_distances(hole, sites[1:], mic=True, vector=True)
    lengths = np.linalg.norm(vectors, axis=1).round(2)
    chosen = np.flatnonzero(lengths == np.unique(lengths)[shell])[0]
    start = host.copy()
    end = host.copy()
    end.positions[sites[1:][chosen]] -= vectors[chosen]
    del start[hole]
    del end[hole]
    return start, end


def interstitial(host, element, here, there):
    return host + Atoms(element, [here]), host + Atoms(element, [there])


def alloy(elements, lattice, a, seed):
    host = bulk("Cu", lattice, a=a, cubic=True) * (2 if lattice == "fcc" else 3)
    host.symbols = np.random.default_rng(seed).permutation(np.resize(elements.split(), len(host)))
    return host


def on_surface(builder, metal, before, after):
    """Each adsorbate is an element, a height, a site, and an offset in surface cells."""
    ends = []
    for adsorbates in (before, after):
        slab = builder(metal, (3, 3, 3), vacuum=6.0)
        slab.pbc = True
        slab.set_constraint(FixAtoms(mask=slab.get_tags() == 3))
        for element, height, site, offset in adsorbates:
            add_adsorbate(slab, element, height, site, offset=offset)
        slab.info.clear()
        ends.append(slab)
    return ends


def hop(builder, metal, element, height, here, there, offset=(0, 0)):
    return on_surface(builder, metal, [(element, height, here, (0, 0))], [(element, height, there, offset)])


def twisted(name, axis, moved, degrees):
    start = molecule(name)
    end = start.copy()
    part = end[moved]
    part.rotate(degrees, np.subtract(*end.positions[axis]), center=end.positions[axis[0]])
    end.positions[moved] = part.positions
    return start, end


def mirrored(name):
    start = molecule(name)
    end = start.copy()
    end.positions[:, 2] *= -1
    return start, end


def moved(name, atom, place):
    start = molecule(name)
    end = start.copy()
    end.positions[atom] = place(start.positions)
    return start, end


def cubic(*args, repeat=2, **options):
    return bulk(*args, cubic=True, **options) * repeat


def tuning():
    perovskite = (
        crystal("SrTiO", [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)], spacegroup=221, cellpar=3.94) * 2
    )
    pair = [("H", 2.6, "ontop", (0.36, 0)), ("H", 2.6, "ontop", (0.65, 0))]
    apart = [("H", 1.0, "fcc", (0, 0)), ("H", 1.0, "fcc", (1, 0))]
    return {
        "vacancy in Cu": vacancy(cubic("Cu")),
        "vacancy in W": vacancy(cubic("W", repeat=3)),
        "vacancy in CuAgAu": vacancy(alloy("Cu Ag Au", "fcc", 3.98, 1)),
        "O vacancy in SrTiO3": vacancy(perovskite, "O"),
        "Li vacancy in LiF": vacancy(cubic("LiF", "rocksalt", a=4.07)),
        "N vacancy in AlN": vacancy(bulk("AlN", "wurtzite", a=3.13, c=5.02) * (3, 3, 2), "N"),
        "H in Pd": interstitial(cubic("Pd", a=3.94), "H", (1.97, 0, 0), (0.985, 0.985, 0.985)),
        "C in Fe": interstitial(cubic("Fe", a=2.84, repeat=3), "C", (1.42, 0, 0), (1.42, 1.42, 0)),
        "Cu on Cu(100)": hop(fcc100, "Cu", "Cu", 1.7, "hollow", "hollow", (1, 0)),
        "N on Ru(0001)": hop(hcp0001, "Ru", "N", 1.1, "hcp", "fcc"),
        "H2 splits on Cu(111)": on_surface(fcc111, "Cu", pair, apart),
        "ethane turns": twisted("C2H6", [0, 1], [2, 3, 4], 120),
        "ammonia inverts": mirrored("NH3"),
        "formic acid turns": twisted("HCOOH", [0, 1], [3], 170),
    }


def harder():
    sheet = graphene(size=(4, 4, 1), vacuum=6.0)
    sheet.pbc = True
    over = sheet.positions + np.array([0, 0, 1.3])
    monoxide = [("C", 1.3, "fcc", (0, 0)), ("O", 2.5, "fcc", (0, 0))]
    split = [("C", 1.1, "fcc", (0, 0)), ("O", 1.2, "fcc", (1, 1))]
    hydroxyl = [("O", 1.3, "fcc", (0, 0)), ("H", 2.3, "fcc", (0, 0))]
    parted = [("O", 1.2, "fcc", (0, 0)), ("H", 1.0, "fcc", (1, 0))]
    shifted = [("C", 1.3, "hcp", (0, 0)), ("O", 2.5, "hcp", (0, 0))]
    return {
        "vacancy in Ni": vacancy(cubic("Ni")),
        "vacancy in Ag": vacancy(cubic("Ag", a=4.15)),
        "vacancy in Mo": vacancy(cubic("Mo", repeat=3)),
        "vacancy in Mg": vacancy(bulk("Mg") * (3, 3, 2)),
        "vacancy in NiPdPt": vacancy(alloy("Ni Pd Pt", "fcc", 3.83, 2)),
        "vacancy in NbMoTaW": vacancy(alloy("Nb Mo Ta W", "bcc", 3.24, 3)),
        "Cl vacancy in NaCl": vacancy(cubic("NaCl", "rocksalt", a=5.69), "Cl"),
        "O vacancy in CaO": vacancy(cubic("CaO", "rocksalt", a=4.84), "O"),
        "F vacancy in CaF2": vacancy(bulk("CaF2", "fluorite", a=5.52) * (3, 3, 2), "F"),
        "Ga vacancy in GaN": vacancy(bulk("GaN", "wurtzite", a=3.22, c=5.24) * (3, 3, 2), "Ga"),
        "H in Ni": interstitial(cubic("Ni"), "H", (1.76, 0, 0), (0.88, 0.88, 0.88)),
        "H in Nb": interstitial(cubic("Nb", repeat=3), "H", (1.65, 0.825, 0), (1.65, 0, 0.825)),
        "O in Ta": interstitial(cubic("Ta", repeat=3), "O", (1.655, 0, 0), (1.655, 1.655, 0)),
        "C in Ni": interstitial(cubic("Ni"), "C", (1.76, 0, 0), (0, 1.76, 0)),
        "Li in Si": interstitial(cubic("Si", a=5.47), "Li", (2.735,) * 3, (4.1025,) * 3),
        "Ag on Ag(111)": hop(fcc111, "Ag", "Ag", 2.2, "fcc", "hcp"),
        "Pt on Pt(110)": hop(fcc110, "Pt", "Pt", 1.2, "hollow", "hollow", (0, 1)),
        "O on W(110)": hop(bcc110, "W", "O", 1.2, "hollow", "hollow", (0, 1)),
        "CO on Pd(111)": on_surface(fcc111, "Pd", monoxide, shifted),
        "CO splits on Rh(111)": on_surface(fcc111, "Rh", monoxide, split),
        "OH splits on Ni(111)": on_surface(fcc111, "Ni", hydroxyl, parted),
        "O on graphene": interstitial(sheet, "O", over[[0, 1]].mean(axis=0), over[[1, 2]].mean(axis=0)),
        "methanol turns": twisted("CH3OH", [0, 1], [2, 4, 5], 120),
        "butane turns": twisted("trans-butane", [1, 2], [0, 4, 6, 7, 10, 11], 115),
        "phosphine inverts": mirrored("PH3"),
        "formic acid passes its proton": moved("HCOOH", 3, lambda r: r[2] + (-0.4, -0.9, 0)),
    }


def varied():
    hydroxyl = [("O", 1.3, "fcc", (0, 0)), ("H", 2.3, "fcc", (0, 0))]
    moved_hydroxyl = [("O", 1.3, "hcp", (0, 0)), ("H", 2.3, "hcp", (0, 0))]
    imide = [("N", 1.1, "fcc", (0, 0)), ("H", 2.1, "fcc", (0, 0))]
    parted = [("N", 1.1, "fcc", (0, 0)), ("H", 1.0, "fcc", (1, 0))]
    oxygen = [("O", 1.9, "ontop", (0.25, 0)), ("O", 1.9, "ontop", (0.75, 0))]
    split = [("O", 1.2, "fcc", (-1, 0)), ("O", 1.2, "fcc", (0, 0))]
    return {
        "vacancy in Pd": vacancy(cubic("Pd", a=3.94)),
        "vacancy in Au": vacancy(cubic("Au", a=4.16)),
        "vacancy in Ta": vacancy(cubic("Ta", repeat=3)),
        "vacancy in Zr": vacancy(bulk("Zr") * (3, 3, 2)),
        "vacancy in CoNiCu": vacancy(alloy("Co Ni Cu", "fcc", 3.55, 4)),
        "vacancy in RhPdAg": vacancy(alloy("Rh Pd Ag", "fcc", 3.97, 5)),
        "K vacancy in KBr": vacancy(cubic("KBr", "rocksalt", a=6.7), "K"),
        "C vacancy in TiC": vacancy(cubic("TiC", "rocksalt", a=4.34), "C"),
        "Li vacancy in Li2S": vacancy(bulk("SLi2", "fluorite", a=5.72) * (3, 2, 2), "Li"),
        "O vacancy in BeO": vacancy(bulk("BeO", "wurtzite", a=2.71, c=4.4) * (3, 3, 2), "O"),
        "H in Cu": interstitial(cubic("Cu"), "H", (1.805, 0, 0), (0.9, 0.9, 0.9)),
        "H in W": interstitial(cubic("W", repeat=3), "H", (1.58, 0.79, 0), (1.58, 0, 0.79)),
        "N in V": interstitial(cubic("V", repeat=3), "N", (1.515, 0, 0), (1.515, 1.515, 0)),
        "O in Ag": interstitial(cubic("Ag", a=4.15), "O", (2.075, 0, 0), (1.04, 1.04, 1.04)),
        "Ni on Ni(100)": hop(fcc100, "Ni", "Ni", 1.6, "hollow", "hollow", (1, 0)),
        "Cu on Cu(110)": hop(fcc110, "Cu", "Cu", 1.1, "hollow", "hollow", (0, 1)),
        "S on Pd(111)": hop(fcc111, "Pd", "S", 1.6, "fcc", "hcp"),
        "H on Rh(100)": hop(fcc100, "Rh", "H", 0.7, "hollow", "hollow", (1, 0)),
        "OH on Cu(111)": on_surface(fcc111, "Cu", hydroxyl, moved_hydroxyl),
        "NH splits on Rh(111)": on_surface(fcc111, "Rh", imide, parted),
        "O2 splits on Pt(111)": on_surface(fcc111, "Pt", oxygen, split),
        "methylamine turns": twisted("H3CNH2", [0, 1], [2, 3, 4], 120),
        "hydrogen peroxide turns": twisted("H2O2", [0, 1], [2], 115),
        "disilane turns": twisted("Si2H6", [0, 1], [2, 3, 4], 120),
    }


def split(metal, first, second, heights, offset=(1, 0)):
    """A molecule that stands in a hollow of the (111) face leaves its upper atom in another."""
    foot, head, apart = heights
    whole = [(first, foot, "fcc", (0, 0)), (second, head, "fcc", (0, 0))]
    return on_surface(fcc111, metal, whole, [whole[0], (second, apart, "fcc", offset)])


def unseen():
    small = (3, 3, 2)
    pair = [("H", 2.9, "ontop", (0.37, 0)), ("H", 2.9, "ontop", (0.63, 0))]
    apart = [("H", 0.9, "fcc", (0, 0)), ("H", 0.9, "fcc", (1, 0))]
    return {
        "vacancy in Pt": vacancy(cubic("Pt", a=3.97)),
        "vacancy in Pb": vacancy(cubic("Pb", a=5.05)),
        "vacancy in V": vacancy(bulk("V", a=2.99) * 3),
        "vacancy in Ti": vacancy(bulk("Ti") * small),
        "vacancy in CuPdAu": vacancy(alloy("Cu Pd Au", "fcc", 3.93, 6)),
        "Na vacancy in NaF": vacancy(bulk("NaF", "rocksalt", a=4.7) * small, "Na"),
        "N vacancy in ZrN": vacancy(bulk("ZrN", "rocksalt", a=4.61) * small, "N"),
        "Zn vacancy in ZnS": vacancy(bulk("ZnS", "zincblende", a=5.45) * small, "Zn"),
        "Na vacancy in Na2O": vacancy(bulk("ONa2", "fluorite", a=5.6) * (3, 2, 2), "Na"),
        "H in Al": interstitial(cubic("Al", a=4.04), "H", (2.02, 0, 0), (1.01, 1.01, 1.01)),
        "H in Mo": interstitial(cubic("Mo", repeat=small), "H", (1.58, 0.79, 0), (1.58, 0, 0.79)),
        "C in Nb": interstitial(cubic("Nb", repeat=small), "C", (1.65, 0, 0), (1.65, 1.65, 0)),
        "N in Pd": interstitial(cubic("Pd", a=3.94), "N", (1.97, 0, 0), (0, 1.97, 0)),
        "O in Cu": interstitial(cubic("Cu"), "O", (1.805, 0, 0), (0.9, 0.9, 0.9)),
        "Pd on Pd(100)": hop(fcc100, "Pd", "Pd", 1.7, "hollow", "hollow", (1, 0)),
        "Ag on Ag(110)": hop(fcc110, "Ag", "Ag", 1.3, "hollow", "hollow", (0, 1)),
        "O on Ni(111)": hop(fcc111, "Ni", "O", 1.1, "fcc", "hcp"),
        "N on Cu(100)": hop(fcc100, "Cu", "N", 0.5, "hollow", "hollow", (1, 0)),
        "CH splits on Ni(111)": split("Ni", "C", "H", (1.1, 2.2, 0.9)),
        "OH splits on Pd(111)": split("Pd", "O", "H", (1.4, 2.4, 0.8)),
        "NO splits on Rh(111)": split("Rh", "N", "O", (1.3, 2.5, 1.2), (1, 1)),
        "H2 splits on Ag(111)": on_surface(fcc111, "Ag", pair, apart),
        "acetaldehyde turns": twisted("CH3CHO", [1, 3], [4, 5, 6], 120),
        "methanethiol turns": twisted("CH3SH", [0, 1], [3, 4, 5], 120),
        "ethanol turns": twisted("CH3CH2OH", [1, 2], [3], 115),
        "nitrogen trifluoride inverts": mirrored("NF3"),
    }
