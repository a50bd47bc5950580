"""The adapter for the Trainer of Hugging Face's transformers."""
