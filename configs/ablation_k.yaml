# For sweep: the neighbours in DAT's density estimate.
extends: waterbirds.yaml
sweep:
  method: dat
  grid:
    k: [3, 5, 10, 20, 30]
