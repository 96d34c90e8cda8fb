# For sweep: the split from which DAT takes its references.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    pool: [[train], [val]]
