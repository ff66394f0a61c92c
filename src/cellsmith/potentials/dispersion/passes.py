"""D3's energy and its derivatives, in three walks over the pairs, with a program for each atom.

    1. N_i = sum_j count(r), and from it the atom's factors, so that C6_ij = sum_c signs[c] f_i[c] f_j[c]
    2. E_i = -1/2 sum_j C6_ij decay(r) window(r), its pull at fixed C6, and dE/dN_i
    3. the pull through the coordination numbers, (dE/dN_i + dE/dN_j) dcount/dr

Each atom sums over all its partners, so nothing is added atomically and the order is fixed.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import array, dot, load_vector, store
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.assembly import bind_totals
from cellsmith.potentials.batch import Batch, Membership, Observables
from cellsmith.potentials.dispersion import formulas
from cellsmith.potentials.dispersion.columns import Columns, Layouts, SortedAtoms
from cellsmith.potentials.dispersion.formulas import Curve, Damping
from cellsmith.potentials.dispersion.tables import (
    CHANNELS,
    ELEMENTS,
    FEW_CHANNELS,
    RADON,
    STATES,
    ElementData,
)
from cellsmith.potentials.dispersion.walk import PairWalk, Partners
from cellsmith.potentials.dispersion.windows import Truncation, Window, attracting, counting
from cellsmith.potentials.neighbours import FARTHEST

STATE_SHARPNESS = 4.0  # a state weighs exp(-4 (N - its own N)^2)
NO_STATE = 1e6  # the distance in N from a state that an element lacks


class Kinds(NamedTuple, Generic[Array]):
    """Of each slot."""

    molecular: Array  # periodic in no direction
    precise: Array  # it takes the long set of channels


class AtomData(NamedTuple, Generic[Array]):
    """Of each sorted row."""

    numbers: Array
    radii: Array
    sizes: Array
    factors: Array  # [channels, rows]
    signed: Array  # [rows, 2, channels]: minus the factors times their signs, and the slopes of those in N
    sensitivities: Array  # dE/dN


class Shares(NamedTuple, Generic[Array]):
    """Of each of the batch's rows."""

    energies: Array
    forces: Array
    virials: Array


@kernel
def _classify(
    k: Trace, kinds: Kinds[Pointer], numbers: Pointer, lattices: Pointer, members: Membership[Pointer]
) -> None:
    slot = k.program
    with k.when(members.active[slot]):
        heaviest = k.variable(0, torch.int64, wide=True)
        for atom, exists in span(k, members.start[slot], members.size[slot]):
            heaviest.set(k.maximum(heaviest, numbers.load(atom, exists)))
        first_vector = [lattices[9 * slot + axis] for axis in range(3)]  # periodic ones come first
        molecular = dot(first_vector, first_vector) > (2 * FARTHEST) ** 2
        kinds.molecular[slot] = molecular
        kinds.precise[slot] = molecular | (k.max(heaviest) > RADON)


def _count(k: Trace, square: Value, bond: Value, window: Window) -> Curve:
    return formulas.count(k, square, bond).times(window.weight(square, bond))


def _state_weights(k: Trace, states: Pointer, number: Value, coordination: Value) -> list[Curve]:
    """They add up to 1, also far from every state. The slopes are in N."""
    own = [states[STATES * number + state].to(torch.float64) for state in range(STATES)]
    gaps = [k.where(state < 0, NO_STATE, coordination - state) for state in own]
    nearest = abs(gaps[0])
    for gap in gaps[1:]:
        nearest = k.minimum(nearest, abs(gap))
    raw = [k.exp(STATE_SHARPNESS * (nearest**2 - gap**2)) for gap in gaps]
    scale = 1 / sum(raw[1:], raw[0])
    weights = [scale * value for value in raw]
    mean = dot(weights, gaps)
    return [Curve(w, 2 * STATE_SHARPNESS * w * (mean - gap)) for w, gap in zip(weights, gaps, strict=True)]


@kernel
def _coordinate(
    k: Trace,
    data: AtomData[Pointer],
    atoms: SortedAtoms[Pointer, Value],
    layouts: Layouts[Pointer],
    members: Membership[Pointer],
    kinds: Kinds[Pointer],
    tables: ElementData[Pointer],
    *,
    truncation: Truncation,
) -> None:
    row = k.program
    slot = members.slot[row]
    with k.when(members.active[slot]):
        window = Window(k, truncation, kinds.molecular[slot], data.radii.dtype)
        own_radius = data.radii[row]
        counted = k.variable(0, data.radii.dtype, wide=True)
        for partners in PairWalk(k, atoms, layouts, members, window.reach).partners():
            radius = own_radius + data.radii.load(partners.row, partners.exists)
            for pairs in partners.images:
                counted += _count(k, pairs.square, radius, window).value
        number = data.numbers[row]
        weights = _state_weights(k, tables.states, number, k.sum(counted.to(torch.float64)))
        chosen = kinds.precise[slot].to(torch.int64)
        first_state = (chosen * ELEMENTS + number) * STATES
        for channel, exists in span(k, 0, CHANNELS):
            by_state = [
                tables.factors.load((first_state + n) * CHANNELS + channel, exists) for n in range(STATES)
            ]
            sign = tables.signs.load(chosen * CHANNELS + channel, exists)
            factor = dot(by_state, [weight.value for weight in weights])
            slope = dot(by_state, [weight.slope for weight in weights])
            data.factors.store(channel * atoms.rows + row, factor, exists)
            data.signed.store(2 * row * CHANNELS + channel, -sign * factor, exists)
            data.signed.store((2 * row + 1) * CHANNELS + channel, -sign * slope, exists)


class _Pull:
    """The force on an atom and its share of the virial, from the slopes in r^2 of its pairs' energies."""

    def __init__(self, k: Trace, dtype: torch.dtype) -> None:
        self._k = k
        self._force = [k.variable(0, dtype, wide=True) for _ in range(3)]
        self._virial = {(a, b): k.variable(0, dtype, wide=True) for a in range(3) for b in range(a, 3)}

    def add(self, vector: np.ndarray, slope: Value) -> None:
        for a in range(3):
            self._force[a] += slope * vector[a]
        for a, b in self._virial:
            self._virial[a, b] += slope * vector[a] * vector[b]

    def force(self) -> np.ndarray:
        return array(2 * self._k.sum(part.to(torch.float64)) for part in self._force)

    def virial(self) -> np.ndarray:
        sums = {axes: self._k.sum(part.to(torch.float64)) for axes, part in self._virial.items()}
        return array(sums[min(a, b), max(a, b)] for a in range(3) for b in range(3))


class _PairStrength:
    """-C6 of a program's atom with its partners, and the slope of that in the atom's own N."""

    def __init__(self, k: Trace, data: AtomData[Pointer], rows: Value, precise: Value) -> None:
        self._k = k
        self._data = data
        self._rows = rows
        self._channels = k.where(precise, CHANNELS, FEW_CHANNELS)
        self._first = [self._own(channel) for channel in range(FEW_CHANNELS)]

    def _own(self, channel: Number) -> Curve:
        first = 2 * self._k.program * CHANNELS
        return Curve(self._data.signed[first + channel], self._data.signed[first + CHANNELS + channel])

    def of(self, partners: Partners) -> Curve:
        k = self._k
        factors = self._data.factors
        c6 = k.variable(0, factors.dtype, partners.row.wide)
        slope = k.variable(0, factors.dtype, partners.row.wide)

        def add(channel: Number, own: Curve) -> None:
            other = factors.load(channel * self._rows + partners.row, partners.exists)
            c6.set(c6 + own.value * other)
            slope.set(slope + own.slope * other)

        for first, own in enumerate(self._first):
            add(first, own)
        for later in k.range(FEW_CHANNELS, self._channels):
            add(later, self._own(later))
        return Curve(c6.get(), slope.get())


@kernel
def _attract(
    k: Trace,
    data: AtomData[Pointer],
    atoms: SortedAtoms[Pointer, Value],
    layouts: Layouts[Pointer],
    members: Membership[Pointer],
    kinds: Kinds[Pointer],
    pair_radii: Pointer,
    shares: Shares[Pointer],
    parameters: Damping,
    *,
    zero_damping: bool,
    truncation: Truncation,
) -> None:
    row = k.program
    slot = members.slot[row]
    dtype = data.factors.dtype
    with k.when(members.active[slot]):
        damping = Damping(*(k.convert(value, dtype, False) for value in parameters))
        window = Window(k, truncation, kinds.molecular[slot], dtype)
        strengths = _PairStrength(k, data, atoms.rows, kinds.precise[slot])
        own_size = data.sizes[row]
        own_radii = ELEMENTS * data.numbers[row]
        energy = k.variable(0, dtype, wide=True)
        sensitivity = k.variable(0, dtype, wide=True)
        pull = _Pull(k, dtype)
        for partners in PairWalk(k, atoms, layouts, members, window.reach).partners():
            strength = strengths.of(partners)
            root_q = own_size * data.sizes.load(partners.row, partners.exists)
            ratio = damping.s8 / damping.s6 * root_q**2
            for pairs in partners.images:
                if zero_damping:
                    radius = pair_radii[own_radii + data.numbers.load(partners.row, partners.exists)]
                    decay = formulas.zero_decay(pairs.square, root_q, radius, damping)
                else:
                    decay = formulas.rational_decay(pairs.square, root_q, damping)
                value, slope = decay.times(window.weight(pairs.square, ratio))
                energy += strength.value * value
                sensitivity += strength.slope * value
                pull.add(pairs.vector, strength.value * slope)
        atom = atoms.order[row]
        data.sensitivities[row] = k.sum(sensitivity)
        shares.energies[atom] = 0.5 * k.sum(energy.to(torch.float64))
        store(shares.forces, atom, pull.force())
        store(shares.virials, atom, pull.virial())


@kernel
def _respond(
    k: Trace,
    data: AtomData[Pointer],
    atoms: SortedAtoms[Pointer, Value],
    layouts: Layouts[Pointer],
    members: Membership[Pointer],
    kinds: Kinds[Pointer],
    shares: Shares[Pointer],
    total: Observables[Pointer],
    *,
    truncation: Truncation,
) -> None:
    row = k.program
    slot = members.slot[row]
    with k.when(members.active[slot]):
        window = Window(k, truncation, kinds.molecular[slot], data.radii.dtype)
        own_radius = data.radii[row]
        own_sensitivity = data.sensitivities[row]
        pull = _Pull(k, data.radii.dtype)
        for partners in PairWalk(k, atoms, layouts, members, window.reach).partners():
            radius = own_radius + data.radii.load(partners.row, partners.exists)
            sensitivity = own_sensitivity + data.sensitivities.load(partners.row, partners.exists)
            for pairs in partners.images:
                slope = sensitivity * _count(k, pairs.square, radius, window).slope
                pull.add(pairs.vector, slope)
        atom = atoms.order[row]
        energy = total.energies[atom] + shares.energies[atom]
        force = load_vector(total.forces, atom) + load_vector(shares.forces, atom) + pull.force()
        virial = load_vector(shares.virials, atom, length=9) + pull.virial()
        k.barrier()
        total.energies[atom] = energy
        store(total.forces, atom, force)
        store(shares.virials, atom, virial)


class Passes:
    """A call adds D3 to the observables of the active slots."""

    def __init__(
        self, batch: Batch, tables: ElementData[Tensor], damping: Damping, zero_damping: bool
    ) -> None:
        rows = batch.atoms
        zeros = batch.device.zeros
        dtype = tables.factors.dtype
        self._numbers = batch.numbers
        self._tables = tables
        self._columns = Columns(batch, dtype)
        self._data = AtomData(
            numbers=zeros(rows, dtype=torch.int64),
            radii=zeros(rows, dtype=dtype),
            sizes=zeros(rows, dtype=dtype),
            factors=zeros(CHANNELS, rows, dtype=dtype),
            signed=zeros(rows, 2, CHANNELS, dtype=dtype),
            sensitivities=zeros(rows, dtype=dtype),
        )
        kinds = Kinds(torch.zeros_like(batch.active), torch.zeros_like(batch.active))
        shares = Shares(
            torch.zeros_like(batch.energies),
            torch.zeros_like(batch.forces),
            zeros(rows, 9, dtype=torch.float64),
        )
        walked = (self._data, self._columns.atoms, self._columns.layouts, batch.members)
        self._launches = [
            _classify.bind(batch.slots, kinds, batch.numbers, batch.lattice, batch.members, threaded=None),
            _coordinate.bind(rows, *walked, kinds, tables, truncation=counting()),
            _attract.bind(
                rows,
                *walked,
                kinds,
                tables.pair_radii,
                shares,
                damping,
                zero_damping=zero_damping,
                truncation=attracting(),
            ),
            _respond.bind(rows, *walked, kinds, shares, batch.observables, truncation=counting()),
            bind_totals(batch, shares.energies, shares.virials),
        ]

    def __call__(self) -> None:
        data = self._data
        self._columns()
        torch.index_select(self._numbers, 0, self._columns.atoms.order, out=data.numbers)
        torch.index_select(self._tables.covalent_radii, 0, data.numbers, out=data.radii)
        torch.index_select(self._tables.sizes, 0, data.numbers, out=data.sizes)
        for launch in self._launches:
            launch()
