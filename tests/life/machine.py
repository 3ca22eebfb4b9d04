"""The state machine that draws a model and then its life, and the record of what it did."""

import collections
import contextlib
import io
import warnings
from typing import NamedTuple

import keras
from helpers import BACKEND
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.life.life import LENGTHS, Fault, Life, Refusal
from tests.life.models import Recipe, recipes
from tests.life.parts import MERGES, RESIZES
from tests.life.reference import NoReference


def one_of(*choices):
    return st.sampled_from(choices)


def _may_have_holes(life):
    return life.is_copy and life.recipe.masks and RESIZES not in life.recipe.traits


lengths, flags = one_of(*LENGTHS), st.booleans()
CONVERT = {
    "side": one_of(None, "left", "right"),
    "infers": flags,
    "skip_padding": one_of(False, True, False),
}
# For each action, when it is possible, and its arguments
ACTIONS = {
    "train": (lambda life: not life.is_quantised, {"lengths": lengths, "front_door": flags}),
    "predict": (None, {"lengths": lengths}),
    "stream": (None, {"lengths": lengths, "chunk": one_of(4, 1, 12)}),
    "generate": (lambda life: life.recipe.takes_ids and life.recipe.is_causal, {}),
    "set_weights": (None, {"how": one_of("assign", "own file", "from stock")}),
    "save_and_load": (None, {}),
    "evaluate": (None, {"lengths": lengths, "front_door": flags}),
    "call": (lambda life: life.is_copy, {"lengths": lengths, "side": one_of("left", "right")}),
    "call_with_holes": (_may_have_holes, {}),
    "convert": (None, CONVERT),
    "clone": (lambda life: life.is_copy, {}),
    "quantise": (lambda life: not life.is_quantised, {}),
    "check": (lambda life: not life.is_quantised, {}),
    "export": (
        lambda life: BACKEND == "tensorflow",
        {"format": one_of("saved_model", "onnx", "litert"), "lengths": lengths},
    ),
}


class Story(NamedTuple):
    """All that it takes to live a life again."""

    recipe: Recipe
    jit: bool
    steps: tuple[tuple[str, dict], ...] = ()

    def __str__(self):
        lines = [f"life = Life({self.recipe}{', jit=True' * self.jit})"]
        for name, arguments in self.steps:
            lines.append(f"life.{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})")
        return "\n".join(lines)


class Teller:
    """Lives a story step by step, and counts the outcomes. A fault ends it."""

    def __init__(self, recipe, jit, counts):
        self.story, self.counts = Story(recipe, jit), counts
        self.life = self.fault = None
        with self._counting("life"):
            self.life = Life(recipe, jit)

    def can(self, name):
        is_possible, _ = ACTIONS[name]
        goes_on = self.life and not (self.life.is_over or self.fault)
        return goes_on and (is_possible is None or is_possible(self.life))

    def do(self, name, arguments):
        self.story = self.story._replace(steps=(*self.story.steps, (name, arguments)))
        before = self.life.model
        with self._counting(name):
            getattr(self.life, name)(**arguments)
        if name == "convert" and self.life.model is not before:
            self.counts["copy", "unpadded" if self.life.is_unpadded else "fast"] += 1

    @contextlib.contextmanager
    def _counting(self, name):
        outcome, quiet = "done", contextlib.redirect_stdout(io.StringIO())  # `quantize` prints.
        try:
            with warnings.catch_warnings(action="ignore"), _whole_tracebacks(), quiet:
                yield
        except Refusal:
            outcome = "refused"
        except NoReference:
            outcome = "no reference"
        except Fault as fault:
            outcome, self.fault = "fault", fault
        self.counts[name, outcome] += 1


@contextlib.contextmanager
def _whole_tracebacks():
    """Keras' filter hides who raised an error."""
    was_filtering = keras.config.is_traceback_filtering_enabled()
    keras.config.disable_traceback_filtering()
    try:
        yield
    finally:
        if was_filtering:
            keras.config.enable_traceback_filtering()


def retold(story):
    teller = Teller(story.recipe, story.jit, collections.Counter())
    for name, arguments in story.steps:
        if teller.can(name):
            teller.do(name, arguments)
    return teller


def live(lives, number, on_fault, models=None, actions=ACTIONS, steps=5, until=lambda: False):
    """Draws so many lives from the seed `number`, and counts the outcomes of each action.

    Hypothesis likes to repeat an action, and to vary the last model a little. A life costs
    seconds, so the machine lets such draws pass. No draw depends on what a life did.
    """
    counts, lived = collections.Counter(), []

    class Machine(RuleBasedStateMachine):
        teller = None

        # Most lives begin with a copy, since most promises are about one.
        @initialize(
            recipe=recipes() if models is None else models,
            jit=one_of(False, BACKEND == "tensorflow", False),
            converts=one_of(True, True, True, False),
            options=st.fixed_dictionaries(CONVERT),
        )
        def build(self, recipe, jit, converts, options):
            is_new = models is not None or _is_new(recipe, lived[-3:])
            if is_new and len(lived) < lives and not until():
                lived.append(recipe)
                self.teller = Teller(recipe, jit, counts)
                if converts:
                    self.do("convert", options)

        def teardown(self):
            """Training shows the most, so no copy goes without."""
            if "train" in actions and "convert" in self.done and "train" not in self.done:
                self.do("train", {})

        @property
        def done(self):
            return [name for name, _ in self.teller.story.steps] if self.teller else []

        # With a rule for each action, Hypothesis would leave most of them out of each life.
        @rule(step=st.one_of(map(_steps_of, actions)))
        def act(self, step):
            (name, arguments), done = step, self.done
            if len(done) < steps and name not in done[-1:] and done.count(name) < 2:
                self.do(name, arguments)

        def do(self, name, arguments):
            if self.teller and self.teller.can(name):
                self.teller.do(name, arguments)
                if self.teller.fault:
                    on_fault(self.teller)

    options = settings(
        max_examples=4 * lives,
        stateful_step_count=2 * steps,
        phases=[Phase.generate],
        derandomize=False,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(Machine), settings=options)
    return counts


def _steps_of(name):
    return st.tuples(st.just(name), st.fixed_dictionaries(ACTIONS[name][1]))


def _is_new(recipe, earlier):
    """Whether it has more than the simplest part, and none of those of the earlier recipes."""
    own = set(recipe.names[1:-1]) - {"dense", *MERGES}
    return bool(own) and not any(own & set(old.names) for old in earlier)
