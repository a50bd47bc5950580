# @package _global_
# Quantisation-aware training, with a straight-through estimator and a running range in gl.State.
model:
  _target_: gradlight.recipes.quantized.QuantizedLanguageModel
