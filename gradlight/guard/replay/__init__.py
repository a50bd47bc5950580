"""Running a recorded bad step again, to find where it began."""
