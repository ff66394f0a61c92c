"""Dynamics on the runner alone, with chosen fields of its state kept in memory; and toy models for it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk

import cellsmith
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.dynamics.method import Dynamics
from cellsmith.atoms.dynamics.replicas import Replicator
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.potentials.pairs import PairPotential

MORSE = {
    "epsilon": 0.34,
    "r0": 2.6,
    "rho0": 4.0,
    "rcut1": 1.2,
    "rcut2": 1.38,
}  # nearest neighbours, as copper's


class Sampled(NamedTuple):
    atoms: Atoms
    series: dict[str, np.ndarray]  # of each field, by frame


class _Sampler(Recorder):
    def __init__(self, fields, every):
        self.fields = ("step", *fields)
        self.every = every
        self.frames = defaultdict(dict)  # by the input's identity, and by step

    def add(self, entry, frame):
        step = frame["step"].item()
        if step >= 0 and step % self.every == 0:
            self.frames[id(entry.atoms)].setdefault(step, frame)
        return self.every - step % self.every

    def begin(self, group):
        pass

    def finish(self, group, state):
        pass

    def discard(self, group):
        pass


def sample(structures, potential, fields=(), every=1, batch_edges=1e9, **options):
    settings = DynamicsSettings(**options)
    replicate = Replicator(settings)
    replicas = [replica for atoms in structures for replica in replicate(atoms)]
    sampler = _Sampler(fields, every)
    runner = Runner(potential, Dynamics(settings), recorder=sampler, batch_edges=batch_edges)
    results = dict(runner.stream(enumerate(replicas)))
    runs = []
    for n, replica in enumerate(replicas):
        frames = sampler.frames[id(replica)].values()
        runs.append(Sampled(results[n], {name: np.squeeze([own[name] for own in frames]) for name in fields}))
    return runs


def pooled(runs, name, skipped):
    """[runs, frames, ...], without the first frames."""
    return np.array([run.series[name][skipped:] for run in runs])


def morse(device="cpu"):
    return cellsmith.Morse(**MORSE, device=device)


def copper(repeat=1, gold=0):
    """At the minimum of `morse`, which takes the gold atoms for copper."""
    atoms = bulk("Cu", a=MORSE["r0"] * 2**0.5, cubic=True).repeat(repeat)
    atoms.numbers[:gold] = 79
    return atoms


class IdealGas(PairPotential):
    name = "ideal-gas"

    def __init__(self):
        super().__init__(1.0, "cpu", "double", {})

    def pair(self, r):
        return torch.zeros_like(r), torch.zeros_like(r)
