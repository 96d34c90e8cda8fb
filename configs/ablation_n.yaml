# For sweep: DAT's references per group.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    n: [16, 32, 56]
