# @package _global_
# A physics-informed network whose equation drowns out its boundary condition. model.boundary_weight=100 cures it.
defaults:
  - override /model: helmholtz
  - override /data: square

callbacks:
  monitor:
    signals: [updates, terms]

trainer:
  max_steps: 1000
  log_every_n_steps: 50
