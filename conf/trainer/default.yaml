_target_: lightning.pytorch.Trainer
default_root_dir: ${paths.output_dir}

accelerator: auto
devices: auto
num_nodes: 1
strategy: auto # `grid` is gl.GridStrategy with the `ranks` options; `auto` is `grid` when that is needed
precision: 32-true

max_steps: 300
max_epochs: -1
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: norm

log_every_n_steps: 10
val_check_interval: 100 # in batches
check_val_every_n_epoch: null
num_sanity_val_steps: 0
enable_progress_bar: true
enable_model_summary: false
