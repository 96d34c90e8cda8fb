# For sweep: how strongly DAT weighs density. At 0 it still uses the group prompts.
extends: waterbirds.yaml
settings:
  dat: {herdings: 1}  # as in the paper
sweep:
  method: dat
  grid:
    lambda_: [0, 0.5, 1, 2, 5, 10, 20]
