"""The examples of each released manual still run.

`stored/manual_*` holds their blocks as released, so never edit them. Of an older
manual it holds only those that show what a later one does not.
"""

import numpy as np
import pytest
from manual import blocks, run_commands, run_python, tagged, trained
from support import DATA, ROOT, pictures

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("default::jaxuq.InputWarning"),  # A warning is no break.
]


def differs_from_today(page):
    """`test_docs.py` runs today's pages, so the same blocks need no second run."""
    today = ROOT / ("" if page.stem == "README" else "docs") / page.name
    if not today.exists():
        return True
    language = "sh" if page.stem == "cli" else "python"
    old, new = (blocks(x.read_text("utf-8"), language) for x in (page, today))
    first = int(page.stem == "tutorial")  # Its first block only trains a model.
    return old[first:] != new[first:]


_WITH_INPUT = '"logits:input"}', '"logits:input", "input"}'
PAGES = [*filter(differs_from_today, sorted(DATA.glob("manual_*/*.md")))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: f"{x.parent.name}/{x.stem}")
def test_a_released_page_runs(page, command, capsys, tmp_path):
    match page.stem:
        case "README":
            run_python(page)
            familiar, junk = map(float, capsys.readouterr().out.split())
            assert familiar == pytest.approx(0.95, abs=0.04)
            assert junk < 0.01
        case "tutorial":
            images, labels = pictures(24_000, 0, classes=10)
            names = run_python(page, images=images / np.float32(255), labels=labels)
            assert names["accepted"].mean() == pytest.approx(0.95, abs=0.03)
        case "cli":
            run_commands(page, command)
            report = (tmp_path / "report.html").read_text("utf-8")
            assert "600 rows are accepted" in report
        case "capture" | "layers":  # The changelog's step for the default layers
            text = page.read_text("utf-8")
            upgraded = tmp_path / page.name
            upgraded.write_text(text.replace(*_WITH_INPUT), "utf-8")
            run_python(upgraded, **trained())
        case "multi-label":
            run_python(page, **trained(), **tagged())
        case _:
            run_python(page, **trained())  # It makes its own assertions.
