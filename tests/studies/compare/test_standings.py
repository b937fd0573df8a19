import pandas as pd
import pytest

from jaxuq import InputError
from jaxuq_studies.compare import standings


def rows(method, *novelty):
    found = {"problem": "a", "split": range(len(novelty)), "question": "auroc"}
    return pd.DataFrame(found | {"method": method, "novelty": novelty})


def test_each_figure_is_over_the_splits_that_were_run(tmp_path):
    releases = rows("0.2.0", 0.7, 0.8, 0.0), rows("0.3.0", 0.6, 0.6, 0.0)
    others = (
        rows("vim", 0.9, 0.5, 1.0),
        rows("knn", 0.8, 0.8, 0.0),
        rows("default", 1, 1),
    )
    pd.concat(releases).to_csv(tmp_path / "releases.csv")
    pd.concat(others).to_csv(tmp_path / "benchmark.csv")
    earlier = standings.recorded(tmp_path)
    found = standings.table(rows("default", 0.7, 0.9), earlier, "novelty").loc["a"]
    expected = {"0.2.0": 75, "0.3.0": 60, "Today": 80, "Best peer": 80}
    leads = {"Over the releases": 5, "Over the peer": 0}
    assert found.to_dict() == pytest.approx(expected | leads)


def test_a_folder_without_records_is_named(tmp_path):
    with pytest.raises(InputError, match=r"releases\.csv is missing"):
        standings.recorded(tmp_path)
