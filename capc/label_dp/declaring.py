"""Let the held-out people alone decide the labels' form and names, which a model file gives away.

`capc.load` judged both from every row. Here each protected cell is read again, on its own, by what the
held-out rows show. Where that cannot be done, the file is refused.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from capc.data.dataset import Dataset
from capc.data.outcomes import InferredDataset, Outcomes, named_classes, read_outcomes, whole_rows
from capc.data.parsing.codes import Vocabulary
from capc.data.parsing.label_lists import read_lists
from capc.data.parsing.labels import TWO_CLASSES, declare_classes, is_no, is_yes
from capc.data.table import Table
from capc.data.text import fold
from capc.errors import InputError

_GIVE_LISTS = 'give the marks between labels, as in `lists="|"`'


def declared(data: Dataset, held: NDArray[np.intp]) -> Dataset:
    if not isinstance(data, InferredDataset) or (table := data.label_column) is None:
        # Yes-or-no columns, which the header names; or classes that came with no column, as folders do.
        return _classes(data, held) if data.single_label else data
    shown = _shown(table, held)
    if not data.single_label:
        return _lists(data, table, shown)
    if shown is None:
        raise _too_few(held)
    if shown.guessed and not shown.class_column:
        raise InputError(
            f"the held-out rows look like lists of labels, and the others like classes; {_GIVE_LISTS}, or "
            "take those marks out of the classes"
        )
    (column,) = table.columns
    if not shown.class_column:
        return _yes_or_no(data, table)
    texts = named_classes(table, column, []).texts if table.label_names else column.texts
    places = np.array(list(map(Vocabulary(shown.names).find, texts)), object)
    y = (places[:, None] == np.arange(len(shown.names)))[column.codes]
    return _classes(replace(data, label_names=shown.names, y=y), held)


def _shown(table: Table, held: NDArray[np.intp]) -> Outcomes | None:
    """The label column as it reads with the held-out rows alone."""
    (column,) = table.columns
    if not len(held):
        return None
    part = column.take(held)
    if any(text.startswith("[") for text in column.texts):  # one list marks a whole column of JSON
        part = replace(part, lists=part.lists and any(text.startswith("[") for text in part.texts))
    try:
        return read_outcomes(
            replace(table, columns=[part], positions=table.positions[held]), [part], None, []
        )
    except InputError as error:
        raise InputError(
            f"the labels' form comes from the {len(held):,} held-out rows; raise `held_out`, or mend "
            f"this: {error}"
        ) from None


def _lists(data: Dataset, table: Table, shown: Outcomes | None) -> Dataset:
    if shown is None and not table.label_names:
        raise _too_few(np.empty(0, np.intp))
    if shown and (shown.class_column or not shown.guessed):
        raise InputError(
            "every held-out row lists exactly one label, so a model for lists would tell that another row "
            f"does not; write one class in each row, or {_GIVE_LISTS}"
        )
    (column,), names = table.columns, shown.names if shown else table.label_names
    read = read_lists(table, column, [], names, alone=True)
    if read.names != names:
        raise InputError(f"the held-out rows list their labels in another form than the rest; {_GIVE_LISTS}")
    y = read.held[column.codes]
    return replace(data, label_names=names, y=y, known=whole_rows(read.known[column.codes], y))


def _classes(data: Dataset, held: NDArray[np.intp]) -> Dataset:
    try:
        names, y = declare_classes(data.label_names, data.y, held)
    except InputError:
        raise _too_few(held) from None
    if names == TWO_CLASSES and isinstance(data, InferredDataset) and data.label_column:
        return _yes_or_no(data, data.label_column)
    return replace(data, label_names=names, y=y, known=whole_rows(y.any(axis=1), y))


def _yes_or_no(data: Dataset, table: Table) -> Dataset:
    """As the column would have been read without the protected rows' stray values, which are unknown."""
    (column,) = table.columns
    texts = named_classes(table, column, []).texts if table.label_names else column.texts
    texts = [fold(text) or ("no" if table.blank_is_no else "") for text in texts]
    yes, no = (np.array([[says(text)] for text in texts])[column.codes] for says in (is_yes, is_no))
    return replace(data, label_names=(column.name,), y=yes, known=yes | no, class_column=None)


def _too_few(held: NDArray[np.intp]) -> InputError:
    return InputError(
        "the labels' names come from the held-out people, so that they tell nothing of the others, and "
        f"those {len(held):,} rows have too few; raise `held_out`, or check `labels` with `capc inspect`"
    )
