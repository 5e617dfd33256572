"""Spares Python's garbage collector while a compiler works."""

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_OBJECTS = 200_000


@contextlib.contextmanager
def rarely() -> Iterator[None]:
    """A compiler makes many objects that stay, so the collector would search the heap often."""
    young, *older = gc.get_threshold()
    # At zero it is off. Above ours, another thread or an outer call will put it back.
    if is_raised := 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(young, *older)
