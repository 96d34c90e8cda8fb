# 400 synthetic images, drawn on first use: circles and triangles with one of the two words on them.
data:
  dataset: demo
methods: [zero_shot, group_prompts, dat_star, dat, balanced]
task:
  classes: [circle, triangle]
  attributes: [says circle, says triangle]
  phrases: {says circle: circle, says triangle: triangle}
  class_prompts: ["a drawing of a {class}."]
  attribute_prompts: ['the word "{attribute}".']
  group_prompts: ['a drawing of a {class} with the word "{attribute}" on it.']
