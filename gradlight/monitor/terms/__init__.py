"""The parts of the `terms` signal: repeating a backward pass unnoticed, and comparing the gradients that it gives."""
