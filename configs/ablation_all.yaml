# For sweep: every combination of the DAT ablations, 1,890 in all.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    lambda_: [0, 0.5, 1, 2, 5, 10, 20]
    n: [16, 32, 56]
    k: [3, 5, 10, 20, 30]
    aggregation: [full, max, average]
    estimator: [slof, lof, knn]
    pool: [[train], [val]]
