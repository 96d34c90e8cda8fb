# For sweep: DAT's density estimator.
extends: waterbirds.yaml
sweep:
  method: dat
  grid:
    estimator: [slof, lof, knn]
