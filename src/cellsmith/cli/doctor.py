"""`cellsmith doctor`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from cellsmith.cli import common, structures
from cellsmith.core.defaults import DEVICE, MODEL, PRECISION

if TYPE_CHECKING:
    from cellsmith.doctor import Diagnosis


def _lines(found: "Diagnosis") -> Iterator[str]:
    yield ", ".join(f"{name} {release}" for name, release in found.versions.items())
    yield f"Host: {found.host}"
    yield f"GPUs: {'; '.join(found.cards) or 'PyTorch sees none'}"
    yield f"Cache: {found.cache}"
    yield f"Tiny jobs on {found.device}"
    for name, cause in found.checks.items():
        yield f"  {name:<18}{f'FAILED: {cause}' if cause else 'ok'}"
    if found.differences:
        yield "Relative differences from the CPU"
    for name, difference in found.differences.items():
        yield f"  {difference:7.0e}  {name}"
    yield "Speed"
    for name, times in found.benchmarks.items():
        measured = ", ".join(f"{seconds:.3f} s on {device}" for device, seconds in times.items())
        yield f"  {name}: {measured or 'not measured'}"


def doctor(
    model: structures.ModelOption = MODEL,
    head: structures.HeadOption = None,
    device: common.DeviceOption = DEVICE,
    precision: common.PrecisionOption = PRECISION,
    as_json: common.JsonOption = False,
) -> None:
    """Check each kind of job on this machine and its GPU, and print what a bug report needs."""
    from cellsmith.doctor import CHECKS, diagnose

    with common.progress("doctor", len(CHECKS)) as show:
        found = diagnose(device, precision, model, head, show)
    common.finish(asdict(found), "\n".join(_lines(found)), {}, as_json, ok=not any(found.checks.values()))
