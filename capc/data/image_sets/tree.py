"""The files of a folder or of an archive, by their paths within it. An archive is read into memory."""

import io
import os
import tarfile
import zipfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from capc.backbones.images import DICOM_MARK_ENDS, is_dicom
from capc.data.features.image_column import IMAGE_NAME, as_path
from capc.data.unpacking import COMPRESSED, DAMAGE, GZIP, check_growth, check_zip, unpack
from capc.errors import InputError

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# A tar's link may lead nowhere, and its header may promise any size.
_DAMAGE = (*DAMAGE, tarfile.TarError, KeyError, OverflowError, MemoryError)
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
        except InputError:
            raise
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
        for name, content in _members(self.path):
            parts = PurePosixPath(as_path(name).lstrip("/")).parts
            if not any(map(_is_stray, parts)):
                yield "/".join(parts), content


def content_of(file: File, name: str) -> bytes:
    """Unzipped, if it is gzipped."""
    try:
        content = file if isinstance(file, bytes) else file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    return unpack(content, name) if content.startswith(GZIP) else content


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


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    packed = path.stat().st_size
    with path.open("rb") as file:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(file) as zipped:
                check_zip(zipped, packed, path.name)
                for info in zipped.infolist():
                    if info.filename and not info.is_dir():
                        yield info.filename, zipped.open(info).read(info.file_size)
        elif file.peek().startswith(COMPRESSED):
            yield from _tar_members(io.BytesIO(unpack(file.read(), path.name)), packed, path.name)
        else:
            yield from _tar_members(file, packed, path.name)


def _tar_members(file: IO[bytes], packed: int, name: str) -> Iterator[tuple[str, bytes]]:
    total = last = 0
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.offset < last or member.size < 0:  # tarfile would go round for ever
                raise tarfile.ReadError
            last = member.offset + 1
            if member.issym() and IMAGE_NAME.fullmatch(member.name):
                raise InputError(f"{name} holds links to images. Pack it with `tar --dereference`.")
            if (member.isfile() or member.islnk()) and (content := tar.extractfile(member)):
                # Links and sparse files take no room in the archive.
                check_growth(total := total + content.seek(0, io.SEEK_END), packed, name)
                content.seek(0)
                yield member.name, content.read()
