"""What a run on shapes need not simulate: cycles that repeat, and GPUs that are alike."""
