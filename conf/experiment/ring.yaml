# @package _global_
# A contrastive encoder whose embeddings travel round the ranks.
defaults:
  - override /model: ring
