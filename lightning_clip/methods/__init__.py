"""One file per method: tensors in, scores out. No Lightning and no I/O."""
