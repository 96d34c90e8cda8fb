# Functional Map of the World as in WILDS (Koh et al. 2021), with the backbone, prompts and settings
# of DAT and TIE. Set data.root to WILDS' fmow_v1.1, which also names the 62 classes.
data:
  dataset: fmow
model: {name: ViT-L-14, pretrained: laion2b_s32b_b82k}
methods: [zero_shot, group_prompts, tie, dat_star, dat]
settings:
  dat: {n: 50, k: 30, lambda_: 10, pool: [train]}
  dat_star: {n: 50, k: 30, lambda_: 10, pool: [train]}
task:
  attributes: [Asia, Europe, Africa, Americas, Oceania]
  phrases: {Americas: America}
  class_prompts: ["A satellite image of {class}."]
  attribute_prompts: ["Over {attribute}"]
  group_prompts: ["A satellite image of {class} over {attribute}."]
  worst_over: attributes
