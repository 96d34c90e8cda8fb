# For sweep: DAT's references per group.
extends: waterbirds.yaml
sweep:
  method: dat
  grid:
    n: [16, 32, 56]
