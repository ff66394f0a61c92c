"""Whether a classic NetCDF file (CDF-1, 2 or 5) is whole. The netCDF library reads zeros past its end.

No library tells where a variable's values lie, so the header is walked for that.
"""

import math
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cellsmith.core.errors import InputError

MAGICS = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
WORD = 4  # bytes of a tag or a type, and the multiple to which everything is padded
TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


class _Extent(NamedTuple):
    begin: int
    size: int  # bytes, of one record if it has records
    has_records: bool


def _padded(size: int) -> int:
    return size + -size % WORD


class _Header:
    """Its parts, to be read in their order."""

    def __init__(self, file: BinaryIO, size: int, version: int) -> None:
        self._file = file
        self._size = size
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def _take(self, size: int) -> bytes:
        if self._file.tell() + size > self._size:
            raise InputError("it is cut short within its header")
        return self._file.read(size)

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "big")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _list(self) -> range:
        self._take(WORD)
        return range(self._count())

    def _pass_values(self, each: int = 1) -> None:
        """Those of an attribute, or the letters of a name."""
        self._take(_padded(each * self._count()))

    def records(self) -> int:
        """A file that was streamed does not count them, and marks that with all bits set."""
        count = self._count()
        return 0 if count == 256**self._count_bytes - 1 else count

    def dimensions(self) -> list[int]:
        """Their lengths. That of the records is 0."""
        lengths = []
        for _ in self._list():
            self._pass_values()
            lengths.append(self._count())
        return lengths

    def pass_attributes(self) -> None:
        for _ in self._list():
            self._pass_values()
            self._pass_values(TYPE_BYTES[self._number(WORD)])

    def variables(self, lengths: list[int]) -> list[_Extent]:
        variables = []
        for _ in self._list():
            self._pass_values()
            shape = [lengths[self._count()] for _ in range(self._count())]
            self.pass_attributes()
            size = TYPE_BYTES[self._number(WORD)] * math.prod(length for length in shape if length)
            self._count()  # the size again, but capped for a large variable
            variables.append(_Extent(self._number(self._offset_bytes), size, 0 in shape))
        return variables


def _needed_bytes(header: _Header) -> int:
    records = header.records()
    lengths = header.dimensions()
    header.pass_attributes()
    variables = header.variables(lengths)
    ends = [item.begin + item.size for item in variables if not item.has_records]
    recorded = [item for item in variables if item.has_records]
    if recorded and records:
        stride = recorded[0].size if len(recorded) == 1 else sum(_padded(item.size) for item in recorded)
        ends += [item.begin + (records - 1) * stride + item.size for item in recorded]
    return max(ends, default=0)


def check_whole(path: Path) -> None:
    """A file of any other kind passes. Errors say "it", for the caller to name the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        magic = file.read(WORD)
        if magic not in MAGICS:
            return
        try:
            needed = _needed_bytes(_Header(file, size, magic[-1]))
        except LookupError:
            raise InputError("its header is damaged") from None
    if size < needed:
        raise InputError(f"it is cut short: it has {size:,} bytes, and its header describes {needed:,}")
