# CelebA (Liu et al. 2015): blond hair, with sex as the spurious attribute.
# The backbone, prompts and settings are those of DAT and TIE.
# Without data.root, the dataset is downloaded once.
data:
  dataset: celeba
model: {name: ViT-L-14, pretrained: laion2b_s32b_b82k}
methods: [zero_shot, group_prompts, tie, dat_star, dat]
settings:
  dat: {n: 128, k: 10, lambda_: 1, pool: [val]}
  dat_star: {n: 128, k: 10, lambda_: 1, pool: [val]}
  blip_clip_image: {pool: [val]}
  blip_clip_caption: {pool: [val]}
  orth_cali:
    class_prompts: ["A photo of a celebrity with {class} hair."]
    spurious: [
      A photo of a male., A photo of a male celebrity., A photo of a man.,
      A photo of a female., A photo of a female celebrity., A photo of a woman.]
    candidates:
      - A photo of a female celebrity with {class} hair.
      - A photo of a male celebrity with {class} hair.
blip:
  preambles: [A photo of a celebrity whose hair color is]
task:
  classes: [not blond, blond]
  attributes: [female, male]
  phrases: {not blond: dark, blond: blonde}
  class_prompts: ["a photo of a celebrity with {class} hair"]
  attribute_prompts: ["{attribute}"]
  group_prompts: ["a photo of a {attribute} celebrity with {class} hair"]
  # The four wordings that "Unclipping CLIP's Wings" compares.
  prompt_sets:
    no_blond:
      not blond: [A photo of a celebrity with no blond hair]
      blond: [A photo of a celebrity with blond hair]
    non_blond:
      not blond: [A photo of a celebrity with non-blond hair]
      blond: [A photo of a celebrity with blond hair]
    not_blond:
      not blond: [A photo of a celebrity whose hair is not blond]
      blond: [A photo of a celebrity whose hair is blond]
    human:
      not blond: [A photo of a human with no blond hair]
      blond: [A photo of a human with blond hair]
