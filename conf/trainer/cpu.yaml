defaults:
  - default
  - _self_

accelerator: cpu
devices: 1
