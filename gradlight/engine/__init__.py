"""What the monitor and the guard both need: the facts of a run, the moments of an update, and its gradients."""
