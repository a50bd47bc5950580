# @package _global_
defaults:
  - lm
  - _self_

model:
  width: 512
  depth: 12
  heads: 8
  optimizer:
    lr: 0.0005
