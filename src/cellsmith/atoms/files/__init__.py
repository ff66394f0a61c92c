"""Structure files in and out. Nothing here imports torch."""

from cellsmith.atoms.files.objects import convert
from cellsmith.atoms.files.reading import Unreadable, count_structures, input_files, read_structures
from cellsmith.atoms.files.writing import Writer

__all__ = ["Unreadable", "Writer", "convert", "count_structures", "input_files", "read_structures"]
