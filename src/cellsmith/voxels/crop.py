"""A block of an image, as users give it: `0:64,0:64,10:74`, or pairs of numbers, or slices."""

import re
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from cellsmith.core.errors import InputError

Crop = tuple[tuple[int, int], ...]  # the start and the stop along each axis
GivenCrop = str | Sequence[slice | Sequence[int | None]]


def _ranges(given: GivenCrop) -> list[Sequence[int | None]]:
    if not isinstance(given, str):
        if any(isinstance(part, slice) and part.step not in (None, 1) for part in given):
            raise ValueError
        return [(part.start, part.stop) if isinstance(part, slice) else part for part in given]
    words = re.findall(r"[^\s,;\[\]]+", re.sub(r"(?<=\d)\s*:\s+(?=\d+(?![\d:]))", ":", given))
    return [[int(end) if end else None for end in word.split(":")] for word in words]


def as_crop(given: GivenCrop | None, shape: Sequence[int]) -> tuple[slice, ...]:
    """Ranges count from 0 and leave their stop out. An end that is not given is the image's."""
    if given is None:
        return tuple(slice(0, count) for count in shape)
    try:
        ends = [
            (0 if start is None else start, count if stop is None else stop)
            for (start, stop), count in zip(_ranges(given), shape, strict=True)
        ]
    except (TypeError, ValueError):
        example = ",".join(f"0:{count}" for count in shape)
        raise InputError(f"crop needs START:STOP for each axis, as in {example}; got {given!r}") from None
    crop = []
    for axis, count, (start, stop) in zip("xyz", shape, ends, strict=False):
        whole = isinstance(start, Integral) and isinstance(stop, Integral)
        if not (whole and 0 <= start < stop <= count):
            raise InputError(f"crop must rise within 0:{count} along {axis}; got {start}:{stop}")
        crop.append(slice(int(start), int(stop)))
    return tuple(crop)


def cuts_pattern(labels: np.ndarray, block: tuple[slice, ...]) -> bool:
    """Whether a plane next to the block differs from the one that would lie there if the block repeated."""
    for axis, part in enumerate(block):
        planes = np.moveaxis(labels[(*block[:axis], slice(None), *block[axis + 1 :])], axis, 0)
        for outside, inside in [(part.stop, part.start), (part.start - 1, part.stop - 1)]:
            if 0 <= outside < len(planes) and not np.array_equal(planes[outside], planes[inside]):
                return True
    return False
