# For sweep: how DAT turns the scores of a class's groups into one.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    aggregation: [full, max, average]
