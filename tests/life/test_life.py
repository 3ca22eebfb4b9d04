"""The short form of `make soak`."""

import pytest
from helpers import BACKEND

from tests.life.machine import live

LIVES = {"tensorflow": 8, "jax": 3, "torch": 16}[BACKEND]


@pytest.mark.slow
@pytest.mark.portable
def test_a_few_lives():
    faults = []
    counts = live(LIVES, 0, lambda teller: faults.append(f"{teller.fault}\n{teller.story}"))
    assert not faults, "\n\n".join(faults)
    # Refusing everything would be right too.
    done, refused = (
        sum(n for key, n in counts.items() if key[1] == k) for k in ("done", "refused")
    )
    assert counts["copy", "fast"]
    assert done > 2 * refused
