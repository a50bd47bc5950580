# CPU ranks, on gloo.
defaults:
  - default
  - _self_

accelerator: cpu
devices: 2
strategy: grid
