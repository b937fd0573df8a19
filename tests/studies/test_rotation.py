"""`jaxuq rotation`, end to end."""

import numpy as np
import pandas as pd
import pytest

from jaxuq_studies.data.datasets import Dataset, Split
from jaxuq_studies.rotation import study


def test_rotations_are_numpys():
    images = np.random.default_rng(0).random((3, 4, 4, 2), np.float32)
    split = Split(images.reshape(3, -1), np.zeros(3))
    dataset = Dataset(split, split, (4, 4, 2))
    for angle in (0, 90, 180, -90):
        expected = np.rot90(images, angle // 90, (1, 2)).reshape(3, -1)
        np.testing.assert_allclose(study.rotated(dataset, angle), expected, atol=1e-6)
    np.testing.assert_array_equal(
        study.rotated(dataset, None), images.swapaxes(1, 2).reshape(3, -1)
    )
    with pytest.raises(ValueError, match="cannot be rotated"):
        study.rotated(dataset._replace(shape=(32,)), 90)


@pytest.mark.parametrize("turn", ["--angle=37.5", "--transpose"])
@pytest.mark.filterwarnings("always::jaxuq.InputWarning")
def test_the_study(command, tiny, tmp_path, turn):
    printed = command(
        "rotation", *tiny, turn, "--epochs=2", "--step=90", f"--out={tmp_path}"
    )
    points, epochs, angles = (
        pd.read_csv(tmp_path / f"{n}.csv") for n in ("points", "epochs", "angles")
    )
    assert "warning: The network is almost never right" in printed.err  # In epoch 1.
    assert len(points) == 2 * 2 * 400
    overall = epochs[epochs["label"] == "all"].set_index(["view", "epoch"])
    means = points.groupby(["view", "epoch"])["confidence"].mean()
    pd.testing.assert_series_equal(overall["confidence"].sort_index(), means, rtol=1e-4)
    assert overall["accuracy"]["upright", 2] > overall["accuracy"]["turned", 2]
    assert overall["logit_norm"]["upright", 2] > overall["logit_norm"]["upright", 1]
    assert len(angles) == 3 * 7
    claims = study.claims(angles).set_index(["angle", "method"])
    assert len(claims) == 3 * 5
    assert claims["gap"][0, study.ESTIMATE] < 0.1
    assert claims["stated"][90, study.ESTIMATE] < claims["stated"][0, study.ESTIMATE]
    latent = angles[angles["method"] == "latent (3, 50)"].set_index("angle")
    assert latent["auroc"][0] == 0.5
    assert latent["accepted"][0] > latent["accepted"][90] + 0.3
    pictures = {path.name for path in tmp_path.rglob("*.png")}
    assert pictures == {"drift.png", "angles.png", "epoch01.png", "epoch02.png"}


def test_one_turn_at_a_time(refusal, tiny):
    assert "not both" in refusal("rotation", *tiny, "--angle=10", "--transpose")
