tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${paths.output_dir}
  name: ""
  version: ""
  default_hp_metric: false
  flush_secs: 2
