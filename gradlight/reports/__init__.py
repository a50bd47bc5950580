"""A run's findings, or a sweep's, as text or as a page. Nothing here imports torch."""

import random

# Importing rich draws a number from Python's generator, which a training script may have seeded.
_state = random.getstate()
import rich.style  # noqa: E402, F401

random.setstate(_state)
