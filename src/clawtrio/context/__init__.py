"""What the model is shown. No I/O."""
