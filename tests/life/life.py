"""One model's life. Each action does what a user would, and compares the outcome with the twin.

An action raises `Fault` if the package is wrong, and `Refusal` if it gave a clear error.
"""

import contextlib
import functools
import linecache
import tempfile
import traceback
import warnings
from pathlib import Path

import keras
import numpy as np
from helpers import host, mask_of

import keras_varlen as kv
from tests.life import reference
from tests.life.parts import ADDS, IDS, LEARNS, MASKED, MEETS, NOISY, POOLS, RESIZES, SLOW
from tests.life.reference import NoReference, Twin, assign, layers_of, values_of, variables_of
from tests.life.users import Own

PACKAGE = Path(kv.__file__).parent
# Few lengths, since JAX compiles each operation for each shape
LENGTHS = {"usual": (13, 9, 11), "far apart": (9, 21, 9), "short": (1, 9, 2)}
WIDTH, RATE, TOLERANCE = 24, 1 / 64, 3e-4


class Fault(AssertionError):
    """Its first argument says what kind of fault it is, and the others give details."""


class Refusal(Exception):
    pass


@contextlib.contextmanager
def calling_the_package():
    """Only a `ValueError` or `TypeError` that the package raises on purpose is a clear error."""
    try:
        yield
    except (Fault, Refusal, NoReference):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        line = linecache.getline(frame.filename, frame.lineno).strip()
        is_meant = Path(frame.filename).is_relative_to(PACKAGE) and line.startswith("raise ")
        if is_meant and isinstance(error, ValueError | TypeError):
            raise Refusal(str(error)) from error
        where = f"{Path(frame.filename).name}, in {frame.name}"
        raise Fault(f"crashes with {type(error).__name__} in {where}", str(error)[:400]) from error


def action(method):
    """Whatever the outcome, the original must be as it was, unless the action is to change it."""

    @functools.wraps(method)
    def checked(self, *args, **kwargs):
        try:
            with calling_the_package(), tempfile.TemporaryDirectory() as folder:
                self.folder = Path(folder)
                method(self, *args, **kwargs)
        except (Refusal, NoReference):
            self._original_is_unchanged()
            raise
        self._original_is_unchanged()

    return checked


class Life:
    """`model` is the original at first, and later a copy, a clone or a loaded model."""

    def __init__(self, recipe, jit=False):
        keras.utils.set_random_seed(0)
        self.recipe, self.jit, self.seed = recipe, jit, 0
        with reference.through_stock_keras():
            self.twin, self.original = Twin(recipe.build()), recipe.build()
        self.is_copy = self.is_quantised = self.is_unpadded = self.is_over = False
        self.side, self.value = "right", None  # The copy takes lengths, unless a value is masked.
        values = reference.random_values(self.twin.variables, 0)
        assign(self.twin.variables, values)
        assign(variables_of(self.original), values)
        self.twin.outputs(self._rows("usual"))
        self._adopt(self.original)

    # Actions that replace the model

    @action
    def convert(self, side=None, infers=False, skip_padding=False):
        recipe, options = self.recipe, {"skip_padding": skip_padding}
        value = (0 if recipe.takes_ids else MASKED) if infers or recipe.masks else None
        if self.is_copy:
            side, value = self.side, self.value
        elif not recipe.masks:
            options |= {"side": side, "infer_from": value}
        try:
            with (
                calling_the_package(),
                warnings.catch_warnings(record=True, action="always") as caught,
            ):
                copy = kv.convert(self.model, **options)
        except Refusal as refusal:
            if not (SLOW | LEARNS in recipe.traits or MEETS in recipe.traits or self.is_copy):
                raise Fault("refuses a model that has an exact copy", str(refusal)) from refusal
            raise
        self.is_copy, self.side, self.value = True, side or "right", value
        self.is_unpadded = any(isinstance(x, kv.layers.Unpadded) for x in layers_of(copy))
        self._adopt(copy)
        said = [str(each.message) for each in caught if each.category is UserWarning]
        if self.is_unpadded and SLOW not in recipe.traits:
            raise Fault("needs `Unpadded` for parts that have a faster form", *said)
        if false := [words for words in said if "does not support masking" in words]:
            raise Fault("warns of a lost mask", *false)

    @action
    def save_and_load(self):
        self._replace(reference.saved_and_loaded)

    @action
    def clone(self):
        self._replace(reference.cloned)

    def _replace(self, function):
        with reference.through_stock_keras():  # It unties weights, and drops foreign state.
            other = variables_of(function(self.twin.model, self.folder))
            np.testing.assert_equal(values_of(other), values_of(self.twin.variables))
        self._adopt(function(self.model, self.folder))

    # Actions that change its weights

    @action
    def quantise(self):
        self.is_over = True  # Unless both models come through
        self.twin.quantise(self._rows("usual"))
        self.model.quantize("int8")
        self.is_quantised, self.is_over = True, False
        self._adopt(self.model)

    @action
    def set_weights(self, how="assign"):
        self.seed += 1
        old = values_of(self.variables)
        new = reference.random_values(self.twin.variables, self.seed)
        path = self.folder / "model.weights.h5"
        if how == "assign" or len(new) != len(self.model.weights):
            assign(self.variables, new)
        elif how == "own file" or self.is_quantised or not self.is_copy:
            assign(self.variables, new)
            self.model.save_weights(path)
            assign(self.variables, old)
            self.model.load_weights(path)
        else:
            stock = self.recipe.build()
            assign(stock.weights, new)
            kv.copy_weights(stock, self.model)
        assign(self.twin.variables, new)
        self._weights_have_changed()

    @action
    def train(self, lengths="usual", front_door=False):
        """One step of gradient descent, which shows the gradients."""
        rows, targets, batches, batched = self._examples(lengths)
        before = values_of(self.variables)
        expected = self.twin.step(batches, batched)
        if front_door or not self.is_copy:
            options = {"batch_size": len(rows), "max_shapes": 1, "verbose": 0}
            kv.fit(self.model, rows, targets, per_step=isinstance(targets, list), **options)
        else:
            self.model.train_on_batch(*self._padded_examples(rows, targets))
        after = values_of(self.variables)
        if NOISY not in self.recipe.traits:
            if not all(np.isfinite(value).all() for value in after):
                raise Fault("trains to NaN")
            for name, is_trained in (("gradients", True), ("statistics", False)):
                pick = functools.partial(self._of_variables, is_trained)
                pairs = zip(before, after, strict=True)
                actual = [(a - b) / RATE if is_trained else b for a, b in pairs]
                self._compare(
                    name,
                    pick(actual),
                    pick(expected),
                    lambda shake, pick=pick: pick(self.twin.step(shake(batches), batched)),
                )
        assign(self.twin.variables, after)
        self._weights_have_changed()

    def _of_variables(self, is_trained, values):
        trained = set(map(id, self.twin.model.trainable_variables))
        pairs = zip(self.twin.variables, values, strict=True)
        return [value for v, value in pairs if (id(v) in trained) == is_trained]

    def _weights_have_changed(self):
        """A tool that has run before may have kept something."""
        if self.model is self.original:
            self._remember_original()
        self._call()
        for use in list(self.uses.values()):
            use()

    # Actions that use it

    @action
    def call(self, lengths="usual", side="right"):
        self._call(lengths, side)

    def _call(self, lengths="usual", side="right"):
        rows = self._rows(lengths)
        expected = self.twin.outputs(rows)
        if not self.is_copy:
            actual = [host(self.model(row[None]))[0] for row in rows]
        else:
            y = self.model(self._inputs([*rows, rows[0][:0]], side))
            actual, mask = list(host(y))[:-1], mask_of(y)
            if expected[0].ndim > 1 and mask is not None:
                actual = [row[valid] for row, valid in zip(actual, mask, strict=False)]
        self._compare_outputs("outputs", actual, rows, expected)

    @action
    def call_with_holes(self):
        """A masked value inside a row means to the copy what it means to the original."""
        rows = self._rows("usual")
        for row in rows:
            row[len(row) // 2] = self.value

        def around_holes(outputs):
            """Stock layers differ in what they leave at a hole."""
            pairs = zip(outputs, map(len, rows), strict=True)
            return [np.delete(y[:n], n // 2, 0) if y.ndim > 1 else y for y, n in pairs]

        expected = around_holes(self.twin.outputs(rows))
        actual = around_holes(host(self.model(self._inputs(rows, "right"))))
        self._compare("outputs", actual, expected, lambda _: around_holes(self.twin.outputs(rows)))

    @action
    def predict(self, lengths="usual"):
        def use():
            expected = self.twin.outputs(rows := self._rows(lengths))
            actual = kv.predict(self.model, rows, max_shapes=1, verbose=0)
            self._compare_outputs("predictions", actual, rows, expected)

        self._use(predict=use)

    @action
    def evaluate(self, lengths="usual", front_door=False):
        rows, targets, batches, batched = self._examples(lengths)
        expected = self.twin.loss(batches, batched)
        if front_door or not self.is_copy:
            options = {"per_step": isinstance(targets, list), "batch_size": 2, "verbose": 0}
            loss = kv.evaluate(self.model, rows, targets, **options)
        else:
            self.model.reset_metrics()
            loss = self.model.test_on_batch(*self._padded_examples(rows, targets))
        self._compare("loss", [loss], expected, lambda s: self.twin.loss(s(batches), batched))

    @action
    def check(self):
        """The package's own check must pass on a copy."""
        self.twin.step(*self._examples("usual")[2:])
        try:
            tolerance = 10 * self._tolerance
            kv.testing.assert_padding_invariant(
                self.model, self._rows("usual"), tolerance=tolerance
            )
        except AssertionError as error:
            if self.is_copy:
                raise Fault("fails the package's own check", str(error)) from error

    @action
    def stream(self, lengths="usual", chunk=4):
        stream = kv.stream(self.model, max_length=WIDTH)

        def use():
            expected = self.twin.outputs(rows := self._rows(lengths))
            x, mask = reference.padded(rows, WIDTH, "right", 1)
            state, steps = stream.initial_state(len(rows)), [[] for _ in rows]
            for start in range(0, max(map(len, rows)), chunk):
                cut = np.s_[:, start : start + chunk]
                y, state = stream.step(x[cut], state, mask[cut].sum(1))
                if (valid := mask_of(y)) is not None:
                    steps = [
                        [*own, row[v]] for own, row, v in zip(steps, host(y), valid, strict=True)
                    ]
            actual = list(map(np.concatenate, steps)) if expected[0].ndim > 1 else host(y)
            self._compare_outputs("streamed outputs", actual, rows, expected)

        self._use(stream=use)

    @action
    def generate(self):
        def use():
            prompts = [row[:n] for row, n in zip(self._rows("usual"), (9, 7), strict=False)]
            found = kv.decoding.generate(self.model, prompts, max_new_tokens=3)
            for row, tokens in zip(prompts, found, strict=True):
                for token in tokens:
                    scores = np.atleast_2d(self.twin.outputs([row])[0])[-1]
                    slack = 10 * self._tolerance * np.abs(scores).max(initial=1)
                    if len(tokens) != 3 or scores[token] < scores.max() - slack:
                        raise Fault("generates other tokens", f"{tokens} for {row}")
                    if token == self.value or (token == 0 and self.recipe.masks):
                        break  # The row would end in padding.
                    row = np.append(row, token)

        self._use(generate=use)

    @action
    def export(self, format="saved_model", lengths="usual"):
        from tests.tools.export.test_formats import load

        expected = self.twin.outputs(rows := self._rows(lengths))
        path, examples = self.folder / "artefact", self._rows("usual")
        kv.export(self.model, path, examples=examples, format=format, output_lengths=True)
        x, mask = reference.padded(rows, WIDTH, "right", 1)
        served = load(path, format)(x=x, valid_length=mask.sum(1, "int32"))
        actual = served["output_0"]
        if expected[0].ndim > 1:
            moves = RESIZES in self.recipe.traits or "backwards" in self.recipe.names
            left = self.side == "left" and not (self.recipe.masks or moves)
            pairs = zip(actual, served["output_0_length"], strict=True)
            actual = [row[len(row) - n :] if left else row[:n] for row, n in pairs]
        self._compare_outputs("exported outputs", actual, rows, expected)

    def _use(self, **named):
        [use] = named.values()
        use()
        self.uses.update(named)

    # The data

    def _rows(self, lengths):
        if isinstance(lengths, str):
            too_short = lengths == "short" and RESIZES in self.recipe.traits
            lengths = LENGTHS["usual" if too_short else lengths]
        rng = np.random.default_rng(lengths)
        if self.recipe.takes_ids:
            return [rng.integers(1, IDS, n, "int32") for n in lengths]
        return [rng.normal(0.5, 1, (n, 4)).astype("float32") for n in lengths]

    def _examples(self, lengths):
        """Rows and their targets, and then both as the twin's batches.

        Where training pools the rows, only a batch that needs no padding is a reference for it.
        """
        traits = self.recipe.traits
        lengths = (9,) if MEETS in traits and not self.is_copy else lengths
        rows = self._rows(lengths if POOLS not in traits else (9,) if MEETS in traits else (9, 9))
        outputs = self.twin.outputs(rows)
        targets = [np.full_like(y, index - 0.5) for index, y in enumerate(outputs)]
        if POOLS in traits:
            batches = [np.stack(rows)], [np.stack(targets)]
        else:
            batches = [row[None] for row in rows], [y[None] for y in targets]
        return rows, targets if outputs[0].ndim > 1 else np.stack(targets), *batches

    def _inputs(self, rows, side):
        """A copy's inputs. Only a model that makes its own masks takes padding on either side."""
        value = self.value if self.value is not None else 1 if self.recipe.takes_ids else np.nan
        x, mask = reference.padded(rows, WIDTH, side if self.recipe.masks else self.side, value)
        return x if self.value is not None else (x, mask.sum(1, "int32"))

    def _padded_examples(self, rows, targets):
        """Unless it would count in an added loss, the batch ends in an empty row of no weight."""
        has_empty = ADDS not in self.recipe.traits
        inputs = self._inputs([*rows, *[rows[0][:0]] * has_empty], self.side)
        y = np.zeros_like(host(self.model(inputs)))
        for row, target in zip(y, targets, strict=False):
            row[...] = target.flat[0]
        weights = np.float32([*[len(y) / len(rows)] * len(rows), 0])
        return inputs, y, weights if has_empty and y.ndim == 2 else None

    # The comparisons

    @property
    def _tolerance(self):
        return 3e-2 if self.is_quantised else TOLERANCE  # One rounding may tip an 8-bit step.

    def _compare_outputs(self, name, actual, rows, expected):
        self._compare(name, actual, expected, lambda shake: self.twin.outputs(shake(rows)))

    def _compare(self, name, actual, expected, again):
        """`again(shake)` computes `expected` anew, to show how far rounding alone moves it."""

        def error(found):
            pairs = zip(found, expected, strict=True)
            return np.max([0, *(np.abs(a - e).max() for a, e in pairs)])

        if (shapes := list(map(np.shape, actual))) != list(map(np.shape, expected)):
            raise Fault(
                f"gives {name} of other shapes", f"{shapes}, not {[e.shape for e in expected]}"
            )
        limit = self._tolerance * max([1, *(np.abs(e).max() for e in expected)])
        if error(actual) <= limit:
            return
        for seed in range(4):
            with self.twin.shaken(seed) as shake:
                moved = again(lambda xs: xs if self.recipe.takes_ids else list(map(shake, xs)))
            if error(moved) > limit / 4 and np.isfinite(error(actual)):
                self.is_over = True
                raise NoReference("Rounding alone moves the result too far.")
        raise Fault(
            f"gives other {name}", f"off by {error(actual):.3g}, where {limit:.3g} is allowed"
        )

    def _adopt(self, model):
        """Makes it the model, and tells which of its variables is which by their values."""
        self.model, self.uses, self.variables = model, {}, []
        left = list(zip(variables_of(model), values_of(variables_of(model)), strict=True))
        for own, value in zip(self.twin.variables, values_of(self.twin.variables), strict=True):
            found = [i for i, (_, x) in enumerate(left) if np.array_equal(x, value)]
            if not found:
                raise Fault("loses a weight", own.path)
            self.variables.append(left.pop(found[0])[0])
        if left:
            raise Fault("gains a weight", left[0][0].path)
        jit = {"jit_compile": True} if self.jit and not self.is_unpadded else {}
        model.compile(keras.optimizers.SGD(RATE), "mse", **jit)
        if model is self.original:
            self._remember_original()
        self._call()

    def _state_of_original(self):
        layers = layers_of(self.original)
        held = [
            (name, value)
            for layer in layers
            for name, value in vars(layer).items()
            if name == "call" or (isinstance(layer, Own) and not name.startswith("_"))
            if value is not None  # Keras leaves some of these when TensorFlow saves a layer.
        ]
        return values_of(variables_of(self.original)), [*held, *((x.name, x) for x in layers)]

    def _remember_original(self):
        self._original_state = self._state_of_original()

    def _original_is_unchanged(self):
        if self.is_over:
            return
        (old_values, old), (values, held) = self._original_state, self._state_of_original()
        if len(values) != len(old_values) or not all(map(np.array_equal, values, old_values)):
            raise Fault("changes the weights of the original")
        if changed := {(n, id(x)) for n, x in held} ^ {(n, id(x)) for n, x in old}:
            raise Fault("changes the attributes of the original", str({n for n, _ in changed}))
