"""Puts an artefact in place only once it is whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import tensorflow as tf

gfile = tf.io.gfile  # A SavedModel's path may be remote.


@contextlib.contextmanager
def replacing(path: str, directory: bool) -> Iterator[str]:
    """Yields a path to write, and moves that to `path` unless something raised."""
    path = path.rstrip("/") or path
    exists = gfile.exists(path)
    if exists and gfile.isdir(path) != directory:
        wanted, found = ("directory", "file") if directory else ("file", "directory")
        raise ValueError(f"This format is a {wanted}, but {path!r} is a {found}.")
    parent = path if exists and directory else os.path.dirname(path)
    scratch = os.path.join(parent, f".export-{uuid.uuid4().hex}")
    staged, backup = os.path.join(scratch, "new"), os.path.join(scratch, "old")
    gfile.makedirs(backup)
    try:
        yield staged
        if exists and directory:
            _swap_files(staged, path, backup)
        else:
            gfile.rename(staged, path, overwrite=True)
    except BaseException:
        if not gfile.listdir(backup):  # Else it is the only copy of the earlier artefact.
            gfile.rmtree(scratch)
        raise
    gfile.rmtree(scratch)


def _swap_files(staged: str, path: str, backup: str) -> None:
    """Replaces all of the artefact's files or none. Other files in `path` stay."""
    with contextlib.ExitStack() as undo:
        for folder, _, names in list(gfile.walk(staged)):
            destination = path + folder.removeprefix(staged)
            gfile.makedirs(destination)
            for name in names:
                new, final = os.path.join(folder, name), os.path.join(destination, name)
                if gfile.exists(final):
                    old = os.path.join(backup, uuid.uuid4().hex + name)
                    gfile.rename(final, old)
                    undo.callback(gfile.rename, old, final)
                gfile.rename(new, final)
                undo.callback(gfile.rename, final, new)
        undo.pop_all()
