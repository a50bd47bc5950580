"""Which steps are sampled."""

_DEFAULT_HISTOGRAM_RATIO = 10


class Cadence:
    """The first step, and then those at which `self.log` would write: n - 1, 2n - 1, and so on.

    Under manual optimization one update may span several steps of the x-axis. It is sampled if a due step
    falls within it, judged by the length of the update before; a miss is made up for at the next.
    """

    def __init__(self, every: int, histogram_every: int | None) -> None:
        self._every = every
        self._histogram_every = every * _DEFAULT_HISTOGRAM_RATIO if histogram_every is None else histogram_every
        self._sampled: int | None = None
        self._histogram: int | None = None
        self._began, self._length = 0, 1

    def begin(self, step: int) -> tuple[bool, bool]:
        """Whether the update that begins at this step is sampled, and whether with histograms."""
        self._began = step

        def due(every: int, last: int | None) -> bool:
            return last is None or (every > 0 and (step + self._length) // every > (last + 1) // every)

        histogram = self._histogram_every > 0 and due(self._histogram_every, self._histogram)
        return histogram or due(self._every, self._sampled), histogram

    def end(self, step: int, sampled: bool, histogram: bool) -> None:
        self._length = step - self._began + 1
        self._sampled = step if sampled else self._sampled
        self._histogram = step if histogram else self._histogram
