"""The one way to wait for something that can only be polled."""

import time
from collections.abc import Callable


def wait_for(is_done: Callable[[], object], seconds: float, pause: float = 0.05) -> bool:
    """Asks until the answer is true, or the time is up. Returns whether it came true."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True
