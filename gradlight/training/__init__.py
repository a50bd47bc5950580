"""Lightning adapters."""
