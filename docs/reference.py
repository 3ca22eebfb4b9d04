"""A griffe extension that shows, in the reference, the arguments that a layer inherits.

Most layers pass `*args` and `**kwargs` on to a Keras class, and inherit `call` from a private
one. `tests/api.txt` spells out those signatures, and a test keeps it true. Reading them from
there spares the build an import of Keras and its backend.
"""

import re
import textwrap
from pathlib import Path

import griffe

API = Path(__file__).parents[1] / "tests" / "api.txt"
KERAS = "https://keras.io/api/layers"
# Each section of keras.io, and a pattern for the names of the layers in it. The first match counts.
SECTIONS = {
    "recurrent_layers": "LSTM|GRU|RNN|Bidirectional|TimeDistributed",
    "convolution_layers": "Conv",
    "pooling_layers": "Pooling",
    "attention_layers": "Attention",
    "core_layers": "Embedding",
    "activation_layers": "Softmax",
    "reshaping_layers": "Cropping|UpSampling|ZeroPadding|RepeatVector",
    "preprocessing_layers/audio_preprocessing": "Spectrogram",
    "preprocessing_layers/numerical": "^Normalization",
    "normalization_layers": "Normalization",
}


class InheritedArguments(griffe.Extension):
    """Gives each public layer and cell its call's arguments, and a link to its Keras class."""

    def on_package(self, *, pkg, **kwargs):
        for name in ("cells", "data", "decoding", "layers"):
            pkg[name].docstring = None  # The pages of these modules have their own introductions.
        signatures = dict(re.findall(r"^kv\.([\w.]+)(\(.*\))$", API.read_text(), re.MULTILINE))
        for path, signature in signatures.items():
            if f"{path}.call" not in signatures:
                continue
            cls = pkg[path].final_target
            has_namesake = f"keras.layers.{cls.name}" in map(str, cls.bases)
            if has_namesake or "args" in cls.parameters:
                spell_out_constructor(cls, signature)
            if has_namesake:
                link = f"[`keras.layers.{cls.name}`]({keras_page(cls.name)})"
                origin = f"The arguments that come from Keras are described at {link}."
            else:
                origin = f"`**kwargs` are those of [`keras.Layer`]({KERAS}/base_layer/)."
            add_prose(cls.docstring, origin)
            has_own_entry = "call" in cls.members and cls["call"].has_docstring
            if not has_own_entry:
                call = as_code("call" + signatures[f"{path}.call"])
                add_prose(cls.docstring, f"**Call arguments:**\n\n{call}")


def keras_page(name):
    """The address of a Keras layer's page, or of the list of all layers if it is not known."""
    for section, pattern in SECTIONS.items():
        if re.search(pattern, name):
            page = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
            if section == "convolution_layers":
                page = page.replace("conv", "convolution")
            return f"{KERAS}/{section}/{page}/"
    return f"{KERAS}/"


def spell_out_constructor(cls, signature):
    """Replaces the constructor's parameters. Those that the class names keep their types."""
    module = griffe.visit("stub", None, f"def __init__(self, {signature[1:]}: ...")
    constructor = module["__init__"]
    for parameter in constructor.parameters:
        if parameter.name in cls.parameters:
            parameter.annotation = cls.parameters[parameter.name].annotation
    cls.set_member("__init__", constructor)


def as_code(signature):
    """A block of code, whose further lines are indented."""
    lines = textwrap.fill(signature, 96, subsequent_indent="     ")
    return f"```python\n{lines}\n```"


def add_prose(docstring, text):
    """Puts `text` at the end of a docstring, but before its examples."""
    body, *examples = re.split(r"\n\n(?=Examples:\n)", docstring.value, maxsplit=1)
    docstring.value = "\n\n".join([body, text, *examples])
