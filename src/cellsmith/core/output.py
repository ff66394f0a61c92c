"""Output files appear whole or not at all, replace nothing unasked, and belong to one job at a time.

A job holds the system's lock on the hidden file .NAME.lock beside each output. The system drops that lock
when the process ends in any way, so a lock file that a killed job left behind stops no one.
"""

import errno
import glob
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from cellsmith.core.errors import InputError

STANDARD_STREAM = Path("-")
DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
LONGEST_NAME = 230  # bytes. File systems allow 255, and the scratch files beside an output have longer names
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as from Lustre that is mounted without flock

_held_locks: set[Path] = set()


def is_stream(path: Path) -> bool:
    """Whether it is no stored file: `-`, a pipe, a device, or a descriptor such as /dev/stdout."""
    if path == STANDARD_STREAM:
        return True
    if not os.path.exists(path) or path.is_dir():
        return False
    return not path.is_file() or path.parent in DESCRIPTOR_FOLDERS


def _check_place(path: Path) -> None:
    if is_stream(path):
        raise InputError(f"{path} is a pipe or a device; give a file name")
    if len(os.fsencode(path.name)) > LONGEST_NAME:
        raise InputError(f"cannot write {path}: its name has over {LONGEST_NAME} bytes")
    if not os.path.isdir(path.parent):
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse, before any work, an output that could not or should not be written."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder; give a file name")
    _check_place(path)
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists; give --overwrite to replace it")


def identity(path: Path) -> tuple[int, int] | str:
    """Equal for all spellings of a path and all links to a file, also before the file exists."""
    try:
        status = os.fstat(0) if path == STANDARD_STREAM else path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def check_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, or another output."""
    written: dict[tuple[int, int] | str, Path] = {}
    for path in outputs:
        other = written.get(identity(path))
        if other is not None:
            raise InputError(f"two outputs are the same file, {other} and {path}; give each its own name")
        written[identity(path)] = path
    for path in inputs:
        output = written.get(identity(path))
        if output is not None:
            raise InputError(f"the output {output} is the input {path}; give the output another name")


def _lock_file(path: Path) -> Path:
    """It lies beside the output. Where that place is read-only, as above a home folder, a folder holds it."""
    if os.path.isdir(path) and not os.access(path.resolve().parent, os.W_OK):
        return path.resolve() / ".cellsmith.lock"
    place = path.resolve() if os.path.isdir(path) else path.parent.resolve() / path.name
    return place.parent / f".{place.name}.lock"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock  # slow to import

    if not os.path.isdir(path):
        _check_place(path)
    lock_file = _lock_file(path)
    lock = filelock.FileLock(lock_file, blocking=False, fallback_to_soft=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another job is writing {path}; wait for it, or give another name") from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise InputError(f"cannot lock {path} with {lock_file}: {error.strerror}") from error
        warnings.warn(f"the file system of {path} has no locks: give no other job that name", stacklevel=2)
    _held_locks.add(lock_file)
    try:
        if lock.is_locked:
            _remove_scratch(path)
        yield
    finally:
        _held_locks.discard(lock_file)
        with suppress(OSError):
            lock_file.unlink()  # while it is held, so that no other job is left with a lock on a lost file
        lock.release()


@contextmanager
def locking(outputs: Sequence[Path], inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Keep every other job from the outputs, which must be no inputs. A folder's lock covers its files."""
    check_apart(outputs, inputs)
    with ExitStack() as stack:
        for path in outputs:
            if os.path.exists(path.parent) or path.parent not in outputs:
                stack.enter_context(_locked(path))
        yield


def scratch_path(path: Path) -> Path:
    """A new hidden name with the same suffix. The next job to lock `path` removes what is left there."""
    return path.with_name(f".{secrets.token_hex(4)}.{path.name}")


def _remove_scratch(path: Path) -> None:
    for stale in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
        if stale.is_dir():
            shutil.rmtree(stale, ignore_errors=True)
        else:
            stale.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` if the block succeeds."""
    partial = scratch_path(path)
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """As `replacing`, and refused while a job in another process writes `path`."""
    lock = nullcontext() if _lock_file(path) in _held_locks else _locked(path)
    with lock, replacing(path) as partial:
        yield partial
