"""The Gradlight tab in TensorBoard."""
