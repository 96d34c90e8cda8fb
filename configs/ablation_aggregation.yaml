# For sweep: how DAT turns the scores of a class's groups into one.
extends: waterbirds.yaml
sweep:
  method: dat
  grid:
    aggregation: [full, max, average]
