# @package _global_
# One training and one validation batch, with nothing saved.
trainer:
  fast_dev_run: true
