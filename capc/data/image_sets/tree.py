"""The files of a folder or of an archive, by their paths within it. An archive is read into memory."""

import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from capc.backbones.images import DICOM_MARK_ENDS, is_dicom
from capc.data.image_column import IMAGE_NAME, as_path
from capc.data.memory import check_room
from capc.errors import InputError

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)
_STRAY = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")

File = Path | bytes


class Tree:
    """`within` narrows a folder's listing to its subfolders whose names start so."""

    def __init__(self, path: Path, within: str = "") -> None:
        self.path, self._within = path, within
        self.name = path.name or path.absolute().name
        self.is_archive = not path.is_dir()

    @cached_property
    def files(self) -> dict[str, File]:
        """In the order of their paths, less what operating systems leave behind."""
        try:
            found = dict(self._unpack() if self.is_archive else self._walk())
        except FileNotFoundError:
            raise InputError(f"File not found: {self.path}. Check the path.") from None
        except _DAMAGE as error:
            why = getattr(error, "strerror", None) or "it is damaged, incomplete or encrypted"
            raise InputError(f"Cannot read {getattr(error, 'filename', None) or self.path}: {why}.") from None
        return dict(sorted(found.items()))

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self.files if IMAGE_NAME.fullmatch(name) or self._is_dicom(name)]

    def get(self, name: str) -> File | None:
        """This needs no listing of a folder."""
        if self.is_archive:
            return self.files.get(name)
        try:
            return path if (path := self.path / name).is_file() else None
        except OSError:  # a cell may be too long for a file's name
            return None

    def read(self, name: str) -> bytes:
        return content_of(self.files[name], name)

    def _is_dicom(self, name: str) -> bool:
        """Scanners name their files IM0001, or by a number with dots."""
        if PurePosixPath(name).suffix[1:].isalpha() and not name.lower().endswith(".ima"):
            return False
        if isinstance(file := self.files[name], bytes):
            return is_dicom(file)
        return starts_as_dicom(file)

    def _walk(self) -> Iterator[tuple[str, File]]:
        waiting: list[tuple[str, frozenset[str]]] = [("", frozenset())]
        while waiting:
            prefix, above = waiting.pop()
            folder = self.path / prefix
            if (real := os.path.realpath(folder)) in above:  # a link back up
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _is_stray(entry.name) or not (prefix or entry.name.lower().startswith(self._within)):
                        continue
                    if entry.is_dir():
                        waiting.append((f"{prefix}{entry.name}/", above | {real}))
                    else:
                        yield prefix + entry.name, folder / entry.name

    def _unpack(self) -> Iterator[tuple[str, File]]:
        total = 0
        for name, size, read in _members(self.path):
            parts = PurePosixPath(as_path(name).lstrip("/")).parts
            if not any(map(_is_stray, parts)):
                total += size
                check_room(2 * total, f"Reading {self.name}", "Extract it, and name the folder.")
                yield "/".join(parts), read()


def content_of(file: File, name: str) -> bytes:
    """Unzipped, if it is gzipped."""
    try:
        content = file if isinstance(file, bytes) else file.read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or "it is damaged or incomplete. Copy it again"
        raise InputError(f"Cannot read {name}: {why}.") from None


def starts_as_dicom(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would use it up
            return False
        with path.open("rb") as file:
            return is_dicom(file.read(DICOM_MARK_ENDS))
    except OSError:
        return False


def _is_stray(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _STRAY


def _members(path: Path) -> Iterator[tuple[str, int, Any]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(zipped.read, info)
        return
    with tarfile.open(path) as tar:
        for member in tar:
            if member.issym() and IMAGE_NAME.fullmatch(member.name):
                raise InputError(f"{path.name} holds links to images. Pack it with `tar --dereference`.")
            if (member.isfile() or member.islnk()) and (file := tar.extractfile(member)):
                yield member.name, member.size, file.read
