"""`jaxuq facts`: telling when a language model makes a fact up."""

from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

from jaxuq_studies.commands import seeded
from jaxuq_studies.commands.progress import progress
from jaxuq_studies.facts import figures, passes, questions, study
from jaxuq_studies.files import expanded
from jaxuq_studies.models import smollm
from jaxuq_studies.reporting import results

ARGUMENTS = ""


def define(values: flags.FlagValues) -> None:
    texts = {
        "facts": (None, "A CSV of prompt, subject and answer; else GeoNames' cities."),
        "model": (smollm.NAME, "A name on the hub, or a folder."),
        "out": ("results/facts", "The folder for the results and the model's passes."),
    }
    values.define_each(flags.DEFINE_string, texts)
    counts = {
        "fit": (2500, "Facts to fit on."),
        "test": (1500, "Facts to test on, about other subjects."),
        "sampled": (500, "Fitting facts that get ten samples, to weigh pairs by."),
    }
    values.define_each(flags.DEFINE_integer, counts, lower_bound=10)
    flags.DEFINE_integer("seed", 0, "Of the split and samples.", 0, 2**31 - 1, values)


def run(values: flags.FlagValues, paths: list[Path]) -> None:
    say, out, seed = progress(), expanded(values.out), values.seed
    results.check_writable(out)
    given = values.facts is not None
    source = questions.read(expanded(values.facts)) if given else questions.geography()
    facts = questions.split(source, values.fit, values.test, seed)
    sampled = (facts["test"] | (facts.index < values.sampled)).to_numpy()

    speaker = passes.Speaker(values.model)
    tokenizer, truth = speaker.tokenizer, facts["answer"]
    choices = np.unique(passes.first_tokens(tokenizer, source["answer"]))
    found = passes.run(
        speaker, facts["prompt"], choices, sampled, seed, out / "passes", say
    )
    settings = {
        "pick": study.picked(found, passes.first_tokens(tokenizer, truth), seed),
        "write": study.written(found, tokenizer, truth, [*source["answer"]]),
    }
    say("fitting the probes")
    rows = pd.concat(study.run(name, x, facts, seed) for name, x in settings.items())
    data = {"facts": len(source), "choices": len(choices), "model": speaker.digest}
    seeded.conclude(values, rows, "facts", figures, data, say)
