"""Structure files in and out. Nothing here imports torch, and ase.io (0.4 s) loads only where needed."""

from cellsmith.atoms.files.counting import count_structures
from cellsmith.atoms.files.listing import Listing, input_files, list_inputs, skipping_remarks
from cellsmith.atoms.files.objects import convert
from cellsmith.atoms.files.reading import Unreadable, read_frames, read_structures
from cellsmith.atoms.files.writing import StructureWriter, is_result
from cellsmith.core.output import is_stream

__all__ = [
    "Listing",
    "StructureWriter",
    "Unreadable",
    "convert",
    "count_structures",
    "input_files",
    "is_result",
    "is_stream",
    "list_inputs",
    "read_frames",
    "read_structures",
    "skipping_remarks",
]
