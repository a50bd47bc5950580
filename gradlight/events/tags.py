"""The tags in an event file. Most are `FAMILY_STATISTIC/NAME`."""

STATISTICS = ("norm", "mean", "std", "abs_mean", "abs_max", "zero_frac", "nonfinite")

GRAD_NORM = "overview/grad_norm"
GRAD_NORM_CLIPPED = "overview/grad_norm_clipped"
NOISE_SCALE = "overview/noise_scale"

# Holds JSON: the format's version, and what the numbers alone do not say about the model.
MANIFEST = "gradlight/manifest"
INCIDENT = "gradlight/incident"  # JSON too
FORMAT_VERSION = 1
PLUGIN = "gradlight"
FILE_SUFFIX = ".gradlight"
