"""The adapter for a script that has not been edited, which `gradlight run` uses."""
