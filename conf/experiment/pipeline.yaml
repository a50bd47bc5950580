# @package _global_
# The default model in two stages. It runs on two CPU ranks unless `trainer=` says otherwise.
defaults:
  - override /trainer: ddp_sim

ranks:
  stages: 2
  microbatches: 4
