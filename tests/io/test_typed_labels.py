"""What people type into a sheet, for each kind of output."""

import numpy as np
import pandas as pd
import pytest

from jaxuq import OTHER, InputError
from jaxuq._io import typed_labels
from jaxuq._kinds import CLASSES, MARKED, MULTI_LABEL, REGRESSION

NAMES = ["card_arrival", "=Fee", "7"]


def parsed(cells, output, names=NAMES, separator=","):
    table = pd.DataFrame(cells, range(2, 2 + len(cells)))
    table.attrs["separator"] = separator
    columns = table.shape[1] if output is REGRESSION else len(names)
    return typed_labels.parsed(table, output, columns, names).tolist()


def test_classes_in_any_spelling():
    cells = ["Card Arrival", "'=fee", "7.0", "007", "other", "-111", "-100"]
    assert parsed(cells, CLASSES) == [0, 1, 2, 2, OTHER, OTHER, -100]


def test_every_unknown_label_is_named_with_its_row():
    message = r"'card_arival' in row 2 \(perhaps 'card_arrival'\); '1' in rows 4, 5"
    with pytest.raises(InputError, match=message):
        parsed(["card_arival", "7", "1", "1"], CLASSES)


def test_a_class_named_other_is_never_taken_for_no_class():
    assert parsed(["other", "-111"], CLASSES, ["other", "b"]) == [0, OTHER]
    with pytest.raises(InputError, match="'OTHER' in row 2 could mean several"):
        parsed(["OTHER"], CLASSES, ["other", "b"])


def test_marks():
    assert parsed(["Right", "FALSE", "1", "no"], MARKED, []) == [1, 0, 1, 0]


def test_several_labels():
    found = parsed(["7 | card_arrival", "=fee; 7", "None", "OTHER"], MULTI_LABEL)
    assert found == [[1, 0, 1], [0, 1, 1], [0, 0, 0], [OTHER] * 3]
    with pytest.raises(InputError, match=r"Row 2 has .* alone"):
        parsed(["7|none"], MULTI_LABEL)
    with pytest.raises(InputError, match="'fees' in row 2"):
        parsed(["7|fees"], MULTI_LABEL)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1.234", "-2e3"], ",", [1.234, -2000]),
        (["1,234", "−0,5"], ";", [1.234, -0.5]),
        (["1.234", "12.345,6"], ";", [1234, 12345.6]),
        (["1,234", "1,234,567"], ",", [1234, 1234567]),
        (["1.234", "0.125"], ";", [1.234, 0.125]),
        (["1 234", "-100"], ";", [1234, -100]),
    ],
)
def test_targets_with_either_decimal_mark(cells, separator, expected):
    assert parsed(cells, REGRESSION, separator=separator) == [[x] for x in expected]


def test_a_target_may_be_missing():
    found = parsed([["1", ""], ["", "2.5"]], REGRESSION)
    np.testing.assert_array_equal(found, [[1, np.nan], [np.nan, 2.5]])


@pytest.mark.parametrize(
    ("cell", "separator"),
    [("1,234", ","), ("1.234", ";"), ("5 kg", ","), ("nan", ","), ("1e99", ",")],
)
def test_a_doubtful_target_is_named_with_its_row(cell, separator):
    with pytest.raises(InputError, match=rf"ow 3.* {cell!r}"):
        parsed(["4", cell], REGRESSION, separator=separator)
