# BLIP-CLIP on Waterbirds, with the preamble of "Unclipping CLIP's Wings".
# On a CPU, captioning takes seconds per image: start with --data.max_per_group 50.
extends: waterbirds.yaml
methods: [zero_shot, blip_clip_image, blip_clip_caption]
blip:
  preambles: [This is a picture of the bird called a]
  # The paper's ablation adds these three. All preambles share one pass through the vision tower.
  #   This is an image of the bird called a
  #   This is an picture of the bird known as a
  #   This is an image of the bird known as a
  resolution: 224 # the paper's is 384, which takes three times as long
