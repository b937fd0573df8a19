"""Peers on a problem with a second encoder, which read one encoder at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxuq import Activations
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.trial import LabelledRows, Trial
from jaxuq_studies.holdout import detectors

FIRST = " (first encoder)"


def _reading(experiment: Experiment, layers: Sequence[str], last: str) -> Experiment:
    """The same rows and logits, with only these `layers`."""

    def narrowed(rows: LabelledRows) -> LabelledRows:
        kept = {name: rows.activations.layers[name] for name in layers}
        return rows._replace(activations=Activations(kept, rows.activations.logits))

    train, held_out, test, *_ = experiment.trial()
    spare = narrowed(held_out) if held_out else None
    trial = Trial(narrowed(train), spare, narrowed(test), last)
    place = experiment.problem, experiment.split, experiment.folder.parent
    return Experiment(*place, experiment.key, lambda: trial)


def on_each(
    measure: Callable[[str, Experiment], Iterable[resume.Row]],
    method: str,
    experiment: Experiment,
) -> Iterator[resume.Row]:
    """A peer's rows on the second encoder alone, then on the model's own layers.

    Our methods get all layers, as does any method where there is one encoder.
    """
    trial = experiment.trial()
    second, reads = trial.second_encoder, detectors.by_name("")[method].needs_layers
    if second is None or method in detectors.OURS or not reads:
        yield from measure(method, experiment)
        return
    yield from measure(method, _reading(experiment, [second], second))
    own = [name for name in trial.train.activations.layers if name != second]
    for row in measure(method, _reading(experiment, own, trial.last)):
        yield row | {"method": row["method"] + FIRST}
