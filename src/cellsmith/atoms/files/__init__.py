"""Structure files in and out. Nothing here imports torch, and ase.io (0.4 s) loads only where needed."""

from cellsmith.atoms.files.formats import input_files
from cellsmith.atoms.files.objects import convert
from cellsmith.atoms.files.reading import Unreadable, count_structures, read_structures
from cellsmith.atoms.files.writing import Writer

__all__ = ["Unreadable", "Writer", "convert", "count_structures", "input_files", "read_structures"]
