# For sweep: the split from which DAT takes its references.
extends: waterbirds.yaml
sweep:
  method: dat
  grid:
    pool: [[train], [val]]
