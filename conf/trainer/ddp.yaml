# Every GPU, on NCCL.
defaults:
  - default
  - _self_

accelerator: cuda
devices: auto
strategy: grid
