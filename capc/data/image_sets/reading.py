"""Tell which kind of image set a source is."""

import io
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from os import PathLike
from pathlib import Path, PurePosixPath

from capc.backbones.images import DICOM
from capc.data.features.image_column import IMAGE_NAME
from capc.data.formats.joining import join, part_of
from capc.data.formats.reading import read_file
from capc.data.formats.xray_headers import is_xrays
from capc.data.image_sets.arrays import read_npz
from capc.data.image_sets.class_folders import CLASS, read_class_folders
from capc.data.image_sets.columns import IMAGE, noting
from capc.data.image_sets.finding import BATCH, Finder, attach, has_images
from capc.data.image_sets.idx import IDX_NAME, read_idx_file, read_idx_folder
from capc.data.image_sets.svhn import SVHN_NAME, read_svhn
from capc.data.image_sets.torch_dataset import is_torch_dataset, read_torch_dataset
from capc.data.image_sets.tree import ARCHIVES, File, Tree, starts_as_dicom
from capc.data.image_sets.voc import VOC_FILE, read_voc
from capc.data.image_sets.xrays import Beside, read_xrays
from capc.data.options import Options
from capc.data.parsing.selection import named
from capc.data.table import Table
from capc.errors import InputError
from capc.files import user_path

_TABLE = re.compile(r"(.*)\.(?:[ct]sv(?:\.gz)?|xlsx|parquet)", re.IGNORECASE)
_XRAY_TABLE = re.compile(r"mimic-cxr.*chexpert.*|data_entry_2017.*", re.IGNORECASE)
_BATCH_TABLE = re.compile(rf"(?:.*/)?{re.escape(BATCH)} 1[^/]*/(?:train|valid)\.csv", re.IGNORECASE)
_OF_TABLES = ("sheet", "columns", "label_names", "images", "unmentioned")


def read(source: object, options: Options) -> Table | None:
    """None if the source is no set of images."""
    if is_torch_dataset(source):
        options.refuse("a torch Dataset", but=["label_names"])
        return read_torch_dataset(source, options)
    if not isinstance(source, str | PathLike):
        return None
    path = user_path(source)
    if path.is_dir() or path.name.lower().endswith(ARCHIVES):
        return _read_tree(Tree(path), options)
    if starts_as_dicom(path):
        raise InputError(f"{path.name} {DICOM}.")
    if IMAGE_NAME.fullmatch(path.name):
        raise InputError(f"{path.name} is one image. Name a folder of images, or a table that lists them.")
    if (suffix := path.suffix.lower()) not in (".npz", ".mat") and not IDX_NAME.fullmatch(path.name):
        return None
    options.refuse(path.name, but=["label_names"])
    if suffix == ".mat":
        return read_svhn(path.name, {path.name: path}, options)
    return read_npz(path, options) if suffix == ".npz" else read_idx_file(path, options)


def refine(table: Table, options: Options) -> Table:
    """Give an ordinary table the images that it names, and what is known of its format."""
    if has_images(table):
        return table
    # The table may lie in a home folder, which is too large to search.
    finder = _given(options) or Finder(Tree(table.folder, within="images"))
    table = _refine(table, finder, _beside(table.folder), options, bare_names=options.images is not None)
    return _checked(table, options)


def _refine(table: Table, finder: Finder, beside: Beside, options: Options, *, bare_names: bool) -> Table:
    if is_xrays(table):
        return read_xrays(table, finder, beside, options)
    options.refuse(f"{table.name}, which is not CheXpert, MIMIC-CXR or Pascal VOC", but=_OF_TABLES)
    return attach(table, finder, bare_names=bare_names)


def _given(options: Options) -> Finder | None:
    if options.images is None:
        return None
    path = user_path(options.images)
    if not (path.is_dir() or (path.is_file() and path.name.lower().endswith(ARCHIVES))):
        raise InputError(f"`images`: {path} is not a folder, nor a .zip or .tar.gz of one. Check the path.")
    return Finder(Tree(path))


def _checked(table: Table, options: Options) -> Table:
    if options.images is not None and not has_images(table):
        raise InputError(
            f"`images`: {table.name} names no image that is in {options.images}. "
            "Check the folder, and that a column holds the files' names."
        )
    return table


def _read_tree(tree: Tree, options: Options) -> Table | None:
    if any(map(VOC_FILE.fullmatch, tree.files)):
        options.refuse("Pascal VOC", but=["images", "uncertain"])
        return _checked(read_voc(tree, _given(options), options), options)
    svhn = {name: file for name, file in tree.files.items() if SVHN_NAME.fullmatch(name)}
    if (svhn and not tree.images) or any(map(IDX_NAME.fullmatch, tree.files)):
        options.refuse(tree.name, but=["label_names"])
        return read_svhn(tree.name, svhn, options) if svhn else read_idx_folder(tree, options)
    if table := _read_label_tables(tree, options):
        return _checked(table, options)
    if not tree.images or any(name.lower().endswith((".arff", ".arff.gz")) for name in tree.files):
        return None
    options.refuse(f"{tree.name}, a folder of images with no table that names them")
    unused = filter(_TABLE.fullmatch, tree.files)
    return noting(
        read_class_folders(tree), *(f"{name} was not used for labels." for name in islice(unused, 3))
    )


def _read_label_tables(tree: Tree, options: Options) -> Table | None:
    """The table that names the images, or one for each part. It lies in the folder, or beside it."""
    files = {name: file for name, file in tree.files.items() if _TABLE.fullmatch(name)}
    # Beside CheXpert's batches lie other labellers' tables of the same images.
    files = {name: file for name, file in files.items() if _BATCH_TABLE.fullmatch(name)} or files
    top = min((name.count("/") for name in files), default=0)
    files = {name: file for name, file in files.items() if name.count("/") <= top}
    beside = _beside(files)
    xrays = {name: file for name, file in files.items() if _XRAY_TABLE.fullmatch(_stem(name))}
    pictured = bool(tree.images) or options.images is not None
    if not pictured:  # only the X-ray sets are of use without their images
        files = {name: file for name, file in files.items() if part_of(_stem(name)) and _is_chexpert(file)}
    elif not files:
        wanted = (tree.name.lower().partition(".")[0] if tree.is_archive else tree.name.lower(), "labels")
        files = {n: f for n, f in _tables_in(tree.path.absolute().parent).items() if _stem(n) in wanted}
    finder = _given(options) or Finder(tree)
    tables = {}
    for name, file in (xrays or files).items():
        table = _refine(_read_table(name, file, options), finder, beside, options, bare_names=True)
        if has_images(table) or is_xrays(table):
            tables[name] = table
        elif all(named([column.name for column in table.columns], title) for title in (IMAGE, CLASS)):
            # A few rows would decide whether the classes are the table's or the folders'.
            raise InputError(
                f"{name} names too few of the images in {tree.name}. Correct its names, with their "
                "extensions, or move it away to take the classes from the folders."
            )
    if len(tables) > 1:
        return _join_parts(tree, tables)
    if not tables and files and len({name.rpartition("/")[0] for name in tree.images}) == 1:
        raise InputError(
            f"No column of {', '.join(files)} names the images in {tree.name}. "
            "Add a column of the files' names, or, for a table without images, name the table itself."
        )
    return next((noting(table, f"The records are those of {name}.") for name, table in tables.items()), None)


def _join_parts(tree: Tree, tables: dict[str, Table]) -> Table:
    parts = {part_of(_stem(name)): name for name in tables}
    if None in parts or len(parts) < len(tables) or len(set(map(has_images, tables.values()))) > 1:
        raise InputError(
            f"{tree.name} has several tables that name images ({', '.join(tables)}), and they are not "
            "the train, val and test parts of one set, each with its images. "
            f"Name one of them, and add `images={tree.path}`."
        )
    names = [parts[part] for part in ("train", "val", "test") if part in parts]
    return join([tables[name] for name in names], list(map(Path, names)), tree.name)


def _stem(name: str) -> str:
    return _TABLE.sub(r"\1", PurePosixPath(name).name).lower()


def _is_chexpert(file: File) -> bool:
    """By the header alone, since any other table will be read elsewhere."""
    with suppress(OSError), io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened:
        return b"Frontal/Lateral" in opened.readline(1000)
    return False


def _tables_in(folder: Path) -> dict[str, File]:
    with suppress(OSError):
        return {path.name: path for path in sorted(folder.iterdir()) if _TABLE.fullmatch(path.name)}
    return {}


def _beside(place: Path | Mapping[str, File]) -> Beside:
    @cache
    def read_beside(word: str) -> Table | None:
        files = _tables_in(place) if isinstance(place, Path) else place
        name = next((name for name in files if re.fullmatch(rf"mimic-cxr.*{word}", _stem(name))), None)
        return _read_table(name, files[name], Options()) if name else None

    return read_beside


def _read_table(name: str, file: File, options: Options) -> Table:
    if isinstance(file, Path):
        return read_file(file, options)
    # The readers of tables need a path. Only its owner can enter this folder.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, PurePosixPath(name).name)
        path.write_bytes(file)
        return replace(read_file(path, options), folder=Path())
