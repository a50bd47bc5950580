"""Where the first release kept `SpikeDetector`, for pickles that name it."""

from gradlight.diagnosis.spikes import SpikeDetector as SpikeDetector
