"""What TensorBoard shows: the Gradlight tab, and entries for its stock tabs. Nothing here imports torch."""
