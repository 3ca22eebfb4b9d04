"""Runs the machine for as long as it is asked to: `make soak MINUTES=20 SEED=1`.

It prints each distinct fault as the shortest life that it can find for it. To run such a life:

    from tests.life.life import Life
    from tests.life.models import Block, Recipe
"""

import argparse
import collections
import dataclasses
import faulthandler
import gc
import logging
import os
import pickle
import sys
import tempfile
import time

import conftest  # noqa: F401  It sets the environment that Keras then reads.
import keras
import psutil

from tests.life.machine import ACTIONS, live, retold
from tests.life.models import Block

LIVES_IN_A_ROUND, TRIES = 20, 40
OUTCOMES = "done", "refused", "no reference", "fault"
MOST_BYTES = 4e9


def simpler(story):
    """Stories that have one thing less."""
    recipe, steps = story.recipe, story.steps

    def without(items, index, *new):
        return (*items[:index], *new, *items[index + 1 :])

    yield from (story._replace(steps=without(steps, i)) for i in range(len(steps) - 1))
    plain = {"form": "functional", "head": "steps", "source": "floats"}
    changes = [{"blocks": without(recipe.blocks, i)} for i in range(len(recipe.blocks))]
    for i, block in enumerate(recipe.blocks):
        fewer = [block._replace(parts=(name,)) for name in block.parts]
        others = [
            *fewer,
            block._replace(merge=None),
            block._replace(inside=None),
            Block(("dense",)),
        ]
        changes += [{"blocks": without(recipe.blocks, i, new)} for new in others if new != block]
    changes += [{key: value} for key, value in plain.items() if getattr(recipe, key) != value]
    yield from (story._replace(recipe=recipe._replace(**change)) for change in changes)
    if story.jit:
        yield story._replace(jit=False)
    for i, (name, arguments) in enumerate(steps):
        if arguments:
            yield story._replace(steps=without(steps, i, (name, {})))


def shortest(teller):
    """Hypothesis would take hundreds of lives to shrink one."""
    tried = []
    while True:
        for story in (each for each in simpler(teller.story) if each not in tried):
            if len(tried) == TRIES:
                return teller
            tried.append(story)
            if kind(other := retold(story)) == kind(teller):
                teller = other
                break
        else:
            return teller


def kind(teller):
    return teller.fault and teller.fault.args[0]


@dataclasses.dataclass
class Soak:
    end: float
    seed: int
    rounds: int = 0
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    faults: list = dataclasses.field(default_factory=list)  # The kind and the parts of each

    def is_over(self):
        return time.time() > self.end

    def must_pause(self):
        return self.is_over() or memory() > MOST_BYTES

    def run_a_round(self):
        number, self.rounds = self.seed * 100_000 + self.rounds, self.rounds + 1
        self.counts += live(LIVES_IN_A_ROUND, number, self.note, until=self.must_pause)
        keras.backend.clear_session()
        gc.collect()

    def note(self, teller):
        if self.knows(teller) or self.knows(teller := shortest(teller)):
            return
        self.faults.append((kind(teller), self.parts(teller) - {"floats", "steps"}))
        print(f"Fault {len(self.faults)}: it {': '.join(teller.fault.args)}")
        print(teller.story, end="\n\n", flush=True)

    def knows(self, teller):
        return any(k == kind(teller) and parts <= self.parts(teller) for k, parts in self.faults)

    def parts(self, teller):
        return {*teller.story.recipe.names, teller.story.steps[-1][0]}

    def summary(self):
        counts = self.counts
        lines = [f"{'':16}" + "".join(f"{outcome:>14}" for outcome in OUTCOMES)]
        for name in ("life", *ACTIONS):
            lines.append(f"{name:16}" + "".join(f"{counts[name, each]:14}" for each in OUTCOMES))
        total = {each: sum(counts[name, each] for name in ACTIONS) for each in OUTCOMES}
        judged = sum(total.values()) - total["no reference"]
        slow, copies = (
            counts["copy", "unpadded"],
            counts["copy", "unpadded"] + counts["copy", "fast"],
        )
        lines += [
            f"{counts['life', 'done']} lives on {keras.backend.backend()}, {judged} actions judged",
            f"Faults: {total['fault']}, of which {len(self.faults)} are distinct",
            f"Refusals: {total['refused'] / max(judged, 1):.1%} of those actions",
            f"Copies with `Unpadded`: {slow / max(copies, 1):.1%} of {copies}",
        ]
        return "\n".join(lines)


def start_afresh(soak):
    """The frameworks never free some of what they compile, so the process replaces itself."""
    with tempfile.NamedTemporaryFile(delete=False) as file:
        pickle.dump(vars(soak), file)
    os.execv(sys.executable, [sys.executable, "-m", __spec__.name, "--resume", file.name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    options = parser.parse_args()
    faulthandler.enable()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # Each new model is a "retracing".
    soak = Soak(time.time() + 60 * options.minutes, options.seed)
    if options.resume:
        with open(options.resume, "rb") as file:
            soak = Soak(**pickle.load(file))
        os.remove(options.resume)
    while not soak.is_over():
        gc.freeze()  # A collection that walks all of TensorFlow's graphs takes half a minute.
        soak.run_a_round()
        if soak.must_pause() and not soak.is_over():
            start_afresh(soak)
    print(soak.summary())
    sys.exit(bool(soak.faults))


def memory():
    return psutil.Process().memory_info().rss


if __name__ == "__main__":
    main()
