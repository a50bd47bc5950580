# @package _global_
# The same three batches, twenty times.
trainer:
  max_steps: -1
  max_epochs: 20
  overfit_batches: 3
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  log_every_n_steps: 1
