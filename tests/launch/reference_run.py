"""The run that the tests of commands and faults start from, or are held to."""

from tests.support import settings

STEPS = 120
RUN = {
    "train__steps": STEPS,
    "train__lr": 2e-3,
    "train__zero": 2,
    "train__checkpoint_every": 20,
    "train__eval_every": 50,
    "launch__processes": 2,
}


def arguments(output, **changes):
    return ["run", "bert", *settings("bert", output=output, **(RUN | changes))]
