# @package _global_
# Two everyday mistakes that raise no error. The monitor names both in the first step.
model:
  _target_: gradlight.recipes.faulty.MiswiredLanguageModel

taps: []

trainer:
  max_steps: 50
