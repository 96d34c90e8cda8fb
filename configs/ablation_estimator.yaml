# For sweep: DAT's density estimator.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    estimator: [slof, lof, knn]
