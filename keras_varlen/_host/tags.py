"""Tags that mark spans: `B-` begins one, `I-` is inside, `E-` ends, `S-` is single, `O` is none."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from keras_varlen._host.rows import unwrapped


class SpanTags(NamedTuple):
    names: list[str]
    roles: np.ndarray  # The letter of each tag
    continues: np.ndarray  # (previous, next): whether the second tag goes on with the first's span

    @classmethod
    def read(cls, tag_names: Iterable[str]) -> "SpanTags":
        if isinstance(tag_names, dict | set | frozenset):
            raise TypeError(
                "`tag_names` must list the names in the order of their ids. Received a "
                f"{type(tag_names).__name__}."
            )
        names = list(unwrapped(tag_names, "`tag_names`"))
        if not names or len(set(names)) < len(names):
            raise ValueError(f"`tag_names` must list each tag once. Received: {names}")
        for name in names:
            marks_span = isinstance(name, str) and name[:2].rstrip("-") in tuple("BIES")
            if name != "O" and not marks_span:
                raise ValueError(
                    "Each of `tag_names` must be 'O', or one of 'B', 'I', 'E' and 'S', alone or "
                    f"with a type as in 'B-PER'. Received {name!r}. Padding needs no tag."
                )
        roles, types = np.array([n[0] for n in names]), np.array([n[2:] for n in names])
        may_go_on = np.isin(roles, ["B", "I"])[:, None] & np.isin(roles, ["I", "E"])
        return cls(list(map(str, names)), roles, may_go_on & (types[:, None] == types))


def bio_forbidden(tag_names: Iterable[str]) -> list[tuple[int | None, int | None]]:
    """The transitions that no well-formed row of BIO or BIOES tags has, for `kv.layers.CRF`.

    An `I-` or `E-` tag must follow a `B-` or `I-` tag of its type. If there are `E-` tags, a
    `B-` or `I-` tag must also be followed by an `I-` or `E-` tag of its type.

    Args:
        tag_names: The names in the order of their ids, such as `["O", "B-PER", "I-PER"]`.

    Returns:
        Pairs `(previous, next)` of ids, in which None is the start or the end of a row.

    Examples:
        >>> kv.decoding.bio_forbidden(["O", "B-PER", "I-PER"])
        [(None, 2), (0, 2)]
    """
    _, roles, continues = SpanTags.read(tag_names)
    needs_previous = np.isin(roles, ["I", "E"])
    needs_next = np.isin(roles, ["B", "I"]) & ("E" in roles)
    inner = np.argwhere((needs_next[:, None] | needs_previous) & ~continues)
    return [
        *((None, int(tag)) for tag in np.flatnonzero(needs_previous)),
        *((int(previous), int(tag)) for previous, tag in inner),
        *((int(tag), None) for tag in np.flatnonzero(needs_next)),
    ]
