# @package _global_
# A sqrt(0) in backward at step 25, which the guard survives and `gradlight replay` finds.
model:
  _target_: gradlight.recipes.faulty.FragileLanguageModel

data:
  _target_: gradlight.recipes.faulty.SometimesPadded
  padded_step: 25

trainer:
  max_steps: 50
