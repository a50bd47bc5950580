"""What to measure in a sampled update, and how it reaches the event file."""
