"""Atomic writing of files."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO

from scorejax._types import StrPath

_DESCRIPTOR_DIRECTORY = "/proc/self/fd"


def check_writable(path: StrPath, *, overwrite: bool) -> None:
    """Raise the `OSError` that writing to `path` would raise, before any work is done."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is a directory or a device. Name a file to write.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass `overwrite=True` to replace it.")
    directory = path.resolve().parent
    if not directory.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {path.parent}.")
    if not os.access(directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: permission denied.")


def write_atomically(path: StrPath, data: bytes, *, overwrite: bool) -> None:
    """Write `data` to a temporary file and rename it to `path`, so a failure keeps any old file.

    On Linux the temporary file is unlinked until it is complete, so SIGKILL leaves no partial file.
    """
    check_writable(path, overwrite=overwrite)
    path = Path(path).resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _open_unlinked_file(path.parent) or temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            descriptor = file.fileno()
            os.fsync(descriptor)
            if not temporary_path.exists():
                # With a `dir_fd`, which an absolute path ignores, the symbolic link is followed.
                source = f"{_DESCRIPTOR_DIRECTORY}/{descriptor}"
                os.link(source, temporary_path, src_dir_fd=descriptor)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_unlinked_file(directory: Path) -> BinaryIO | None:
    """Open an `O_TMPFILE` in `directory`, or return `None` if the system does not support it."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTOR_DIRECTORY):
        with contextlib.suppress(OSError):
            return open(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None
