"""What the studies that repeat over seeds share: their flag, and their ending."""

from collections.abc import Callable
from types import ModuleType

import pandas as pd
from absl import flags

from jaxuq import InputError
from jaxuq_studies.files import expanded
from jaxuq_studies.holdout.settings import versions
from jaxuq_studies.models import hub
from jaxuq_studies.reporting import results


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("seeds", "0,1,2,3,4", "One run for each.", values)


def seeds(values: flags.FlagValues) -> list[int]:
    words = values.parse_items(values.seeds)
    if not words or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(
            f"--seeds takes whole numbers of up to nine digits, such as 0,1,2, not "
            f"{values.seeds!r}."
        )
    return list(dict.fromkeys(map(int, words)))


def conclude(
    values: flags.FlagValues,
    rows: pd.DataFrame,
    name: str,
    figures: ModuleType,
    data: object,
    say: Callable[[str], None],
    folder: str = "",
) -> None:
    """Writes the rows, what `figures` makes of them, the flags and `data`."""
    out = expanded(values.out) / folder
    with results.publish(out, say) as scratch:
        results.write_rows(rows, scratch / f"{name}.csv")
        settings = {**values.flag_values_dict(), "data": data, "versions": versions()}
        results.write_json(
            settings | {"revisions": hub.served}, scratch / "settings.json"
        )
        rows = figures.read(scratch / f"{name}.csv")
        figures.draw(rows, scratch)
        written = ", ".join(sorted(path.name for path in scratch.iterdir()))
    print(f"\n{figures.text(rows)}\nWrote {written} in {out}")
