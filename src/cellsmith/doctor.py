"""What a bug report needs: the machine and libraries, a tiny job of each kind, and two timings.

On a GPU, each job begins with its trials against the CPU; see `core.trust`.
"""

import platform
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch
from ase import Atoms

import cellsmith
from cellsmith.core import trust
from cellsmith.core.cache import cache_folder
from cellsmith.core.defaults import MODEL
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.loop import NotCaptured
from cellsmith.potentials.engine.model import Model

LIBRARIES = ("torch", "triton", "llvmlite", "numpy", "ase")
STIFF = ("0:void", "1:E=1,nu=0.3")
MIXED = ("0:E=1,nu=0.3", "1:E=5,nu=0.2")
CONDUCTING = ("0:void", "1:k=1")
BOND = 2.5  # A
TINY = 12  # voxels along a cell that is only checked


@dataclass
class Patient:
    """A device, with what the jobs need on it."""

    device: str
    precision: str
    model_name: str
    head: str | None

    @cached_property
    def model(self) -> Model:
        return cellsmith.load_model(self.model_name, self.device, self.precision, self.head)


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    host: str
    cards: list[str]
    cache: str
    device: str  # that was checked
    checks: dict[str, str]  # why each failed, or nothing
    differences: dict[str, float]  # of each trial on a GPU from the CPU
    benchmarks: dict[str, dict[str, float]]  # seconds on each device


def _crystals(patient: Patient, count: int) -> list[Atoms]:
    rng = np.random.default_rng(0)
    numbers = patient.model.numbers
    corners = [(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)]
    element = 29 if 29 in numbers else numbers[-1]  # copper, if the model has it
    crystal = Atoms([element] * 4, scaled_positions=corners, cell=[BOND * 2**0.5] * 3, pbc=True) * (1, 1, 2)
    crystals = [crystal.copy() for _ in range(count)]
    for copy in crystals:
        copy.rattle(0.05, rng=rng)
    return crystals


def _relax(patient: Patient, optimizer: str, count: int, steps: int) -> None:
    crystals = _crystals(patient, count)
    cellsmith.relax(crystals, patient.model, optimizer=optimizer, steps=steps, fmax=1e-9, cell="free")


def _search(patient: Patient) -> None:
    cellsmith.relax(_crystals(patient, 1), patient.model, minimum=True, steps=3, fmax=1e3)


def _simulate(patient: Patient, ensemble: str, thermostat: str | None) -> None:
    cellsmith.md(_crystals(patient, 1), patient.model, steps=3, ensemble=ensemble, thermostat=thermostat)


def _swap(patient: Patient) -> None:
    """With a pair potential, as a model may know only one element."""
    (alloy,) = _crystals(patient, 1)
    alloy.symbols = ["Cu", "Ni"] * (len(alloy) // 2)
    morse = cellsmith.Morse(r0=BOND, device=patient.device, precision=patient.precision)
    cellsmith.md(alloy, morse, steps=3, swap="Cu:Ni", swap_every=1)


def _band(patient: Patient) -> None:
    """A vacancy hops."""
    (start,) = _crystals(patient, 1)
    end = start.copy()
    end.positions[1] = start.positions[0]
    cellsmith.neb([(start[1:], end[1:])], patient.model, images=1, steps=3)


def _homogenize(patient: Patient, shape: tuple[int, ...], phases: tuple[str, ...]) -> None:
    """A solid with a round hole."""
    offsets = np.indices(shape, sparse=True)
    labels = sum((along / count - 0.5) ** 2 for along, count in zip(offsets, shape, strict=True)) > 0.1
    cellsmith.homogenize(labels, phases, device=patient.device, precision=patient.precision)


def _design(patient: Patient, dimension: int, phase_field: float | None, optimizer: str) -> None:
    cellsmith.design(
        [TINY] * dimension,
        target="K=0.1,G=0.05",
        phase_field=phase_field,
        optimizer=optimizer,
        max_evaluations=2,
        attempts=1,
        device=patient.device,
        precision=patient.precision,
    )


Check = Callable[[Patient], None]
CHECKS: dict[str, Check] = {
    **{
        name: partial(_relax, optimizer=name, count=1, steps=3)
        for name in ("precon", "lbfgs", "fire", "fire-vv")
    },
    "minimum": _search,
    "nve": partial(_simulate, ensemble="nve", thermostat=None),
    "nvt, nose-hoover": partial(_simulate, ensemble="nvt", thermostat="nose-hoover"),
    "npt, csvr": partial(_simulate, ensemble="npt", thermostat="csvr"),
    "nvt, swaps": _swap,
    "band": _band,
    "2D conductivity": partial(_homogenize, shape=(TINY,) * 2, phases=CONDUCTING),
    "3D conductivity": partial(_homogenize, shape=(TINY,) * 3, phases=CONDUCTING),
    "2D stiffness": partial(_homogenize, shape=(TINY,) * 2, phases=MIXED),
    "3D stiffness": partial(_homogenize, shape=(TINY,) * 3, phases=MIXED),
    "2D design": partial(_design, dimension=2, phase_field=None, optimizer="linearized"),
    "3D design": partial(_design, dimension=3, phase_field=None, optimizer="linearized"),
    "3D phase field": partial(_design, dimension=3, phase_field=1.0, optimizer="newton"),
}
BENCHMARKS: dict[str, Check] = {
    "5 force calls on 100 crystals": partial(_relax, optimizer="precon", count=100, steps=4),
    "the stiffness of 64^3 voxels": partial(_homogenize, shape=(64,) * 3, phases=STIFF),
}


def _failure(check: Check, patient: Patient) -> str:
    """Tiny jobs that are cut short warn of that, which says nothing about the machine."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", NotCaptured)
        try:
            check(patient)
        except InputError as error:
            return str(error).removesuffix(trust.ADVICE)
        except Exception as error:  # a bug report wants it, whatever it is
            return f"{type(error).__name__}: {error}"
    return ""


def _check_given_model(patient: Patient) -> None:
    """Raise InputError for a wrong model or head. That the default model is missing is for the checks."""
    is_default = patient.model_name == MODEL
    if is_default and (patient.head is None or _failure(_load, replace(patient, head=None))):
        return
    _load(patient)


def _load(patient: Patient) -> None:
    _ = patient.model


def _seconds(benchmark: Check, patients: list[Patient]) -> dict[str, float]:
    """Of a second run. A device on which the first fails has no time."""
    times = {}
    for patient in patients:
        if not _failure(benchmark, patient):
            start = time.perf_counter()
            _failure(benchmark, patient)
            times[patient.device] = time.perf_counter() - start
    return times


def _versions() -> dict[str, str]:
    versions = {"cellsmith": cellsmith.__version__, "Python": platform.python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "not installed"
    versions["PyTorch for"] = trust.platform()
    return versions


def _card(number: int) -> str:
    try:
        properties = torch.cuda.get_device_properties(number)
    except RuntimeError as error:
        return f"unusable ({error})"
    return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"


def _host(cpu: Device) -> str:
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{platform.platform()}; {cpu}, {instructions}; {cpu.free_bytes() / 2**30:.1f} GiB free"


def diagnose(
    device: str, precision: str, model: str, head: str | None, show: Callable[[int, str], None]
) -> Diagnosis:
    """`show` gets the number of checks that are done, and the name of the next."""
    chosen = choose_device(device, precision)
    names = dict.fromkeys(["cpu", str(chosen.where)])
    patients = [Patient(name, chosen.precision, model, head) for name in names]
    _check_given_model(patients[0])
    checks = {}
    with trust.examination() as differences:
        for done, (name, check) in enumerate(CHECKS.items()):
            show(done, name)
            checks[name] = _failure(check, patients[-1])
        show(len(CHECKS), "benchmarks")
        benchmarks = {name: _seconds(benchmark, patients) for name, benchmark in BENCHMARKS.items()}
    return Diagnosis(
        versions=_versions(),
        host=_host(chosen.on_cpu()),
        cards=[_card(number) for number in range(torch.cuda.device_count())],
        cache=str(cache_folder("")),
        device=f"{chosen.where}, in {chosen.precision} precision",
        checks=checks,
        differences=differences,
        benchmarks=benchmarks,
    )
