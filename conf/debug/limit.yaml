# @package _global_
# Three short epochs.
trainer:
  max_steps: -1
  max_epochs: 3
  limit_train_batches: 4
  limit_val_batches: 2
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  log_every_n_steps: 1
