"""Values that a masked array or pandas marks as missing are never read."""

import chex
import numpy as np
import pandas as pd
import pytest
from support import METHODS, blobs, curve

import jaxuq

ROWS, LABELS = blobs(600)
HELD_OUT, HELD_OUT_LABELS = blobs(600, seed=1)
MISSING = np.arange(600) % 5 == 0
SOFTMAX = jaxuq.MaxSoftmax()


def masked(x, under):
    """With the last value of each missing row masked, and wrong under its mask."""
    mask = np.zeros(x.shape, bool)
    mask.reshape(600, -1)[MISSING, -1] = True
    return np.ma.array(np.where(mask, x.dtype.type(under), x), mask=mask)


@pytest.mark.parametrize(
    "form",
    [
        lambda y: masked(y, 1),
        lambda y: masked(y[:, None], 999),
        lambda y: masked(np.eye(3)[y], np.nan),
        lambda y: pd.Series(y, dtype="Int64").mask(MISSING),
        lambda y: pd.Series(y, dtype="Int64").mask(MISSING).array,
        lambda y: pd.Series(y, dtype="Int64").mask(MISSING).to_frame(),
    ],
)
def test_a_missing_label_is_one_of_minus_100(form):
    method, known = METHODS["mahalanobis"], ~MISSING
    found = jaxuq.fit(ROWS, form(LABELS), method)
    found = jaxuq.calibrate(found, HELD_OUT, labels=form(HELD_OUT_LABELS))
    expected = jaxuq.fit(ROWS[known], LABELS[known], method)
    labels = np.where(known, HELD_OUT_LABELS, -100)
    expected = jaxuq.calibrate(expected, HELD_OUT, labels=labels)
    chex.assert_trees_all_equal(found, expected)


def test_a_masked_target_is_a_gap():
    (rows, y), (held_out, z) = curve(600, 0), curve(600, 1)
    y, z = masked(y, -9999), masked(z, -9999)
    method = jaxuq.LatentRegression()
    found = jaxuq.calibrate(jaxuq.fit(rows, y, method), held_out, labels=z)
    expected = jaxuq.fit(rows, y.filled(np.nan), method)
    expected = jaxuq.calibrate(expected, held_out, labels=z.filled(np.nan))
    chex.assert_trees_all_equal(found, expected)


def test_a_masked_activation_is_not_read():
    rows = jaxuq.Activations(ROWS.layers, masked(ROWS.logits, 50))
    with pytest.raises(ValueError, match=r"row 0.*masked value"):
        jaxuq.fit(rows, LABELS, SOFTMAX)
    detector = jaxuq.fit(rows, masked(LABELS, 0), SOFTMAX)
    expected = np.where(MISSING, 0, jaxuq.score(detector, ROWS))
    np.testing.assert_array_equal(jaxuq.score(detector, rows), expected)


@pytest.mark.parametrize("groups", [LABELS % 2, np.array(["a", "b"])[LABELS % 2]])
def test_a_masked_group_is_refused(groups):
    detector = jaxuq.fit(ROWS, LABELS, SOFTMAX)
    with pytest.raises(ValueError, match=r"masked values.*filled"):
        jaxuq.calibrate(detector, HELD_OUT, groups=np.ma.array(groups, mask=MISSING))


def names_with(gap):
    return [gap if row == 7 else "ab"[row % 2] for row in range(600)]


NUMBERS = [None if row == 7 else row % 2 for row in range(600)]
GAPPED = {
    "None": names_with(None),
    "NaN": names_with(np.nan),
    "NA": names_with(pd.NA),
    "objects": np.array(names_with(np.float32("nan")), object),
    "str": pd.Series(names_with(None), dtype="str"),
    "string": pd.array(names_with(None), dtype="string"),
    "frame": pd.DataFrame({"language": names_with(None)}),
    "categorical": pd.Categorical(names_with(None)),
    "categorical numbers": pd.Series(pd.Categorical(NUMBERS)),
    "nullable": pd.Series(NUMBERS, dtype="Int64"),
    "booleans": pd.array(NUMBERS, dtype="boolean"),
    "NumPy": np.array(names_with(np.nan), np.dtypes.StringDType(na_object=np.nan)),
    "masked": np.ma.masked_equal(names_with("?"), "?"),
}


@pytest.fixture(scope="module")
def grouped():
    detector = jaxuq.fit(ROWS, LABELS, SOFTMAX)
    groups = pd.Series(["nan", "None"] * 300)  # As names, these are sound.
    return jaxuq.calibrate(detector, HELD_OUT, groups=groups)


@pytest.mark.parametrize("form", GAPPED)
def test_a_gap_in_the_groups_is_named(grouped, form):
    for ask in (jaxuq.calibrate, jaxuq.accept):
        with pytest.raises(jaxuq.InputError, match=r"gap in row 7\b.*fillna"):
            ask(grouped, HELD_OUT, groups=GAPPED[form])
