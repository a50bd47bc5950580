"""The callbacks, the strategy and the pipeline for a Lightning Trainer."""
