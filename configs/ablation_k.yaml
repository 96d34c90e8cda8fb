# For sweep: the neighbours in DAT's density estimate.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    k: [3, 5, 10, 20, 30]
