# Small and big cats of ImageNet, as in "Unclipping CLIP's Wings". Set data.root to your ILSVRC2012.
# ImageNet's train images are scored, and methods fit on its 650 val images.
data:
  dataset: cats
methods: [zero_shot, fine_grained, blip_clip_image]
blip:
  preambles: [This is a picture of the cat called a]
task:
  classes: [small cat, big cat]
  class_prompts: ["This is the image of a {class}."]
  prompt_sets:
    subfamily:
      small cat: [This is the image of a Felinae.]
      big cat: [This is the image of a Pantherinae.]
  subclasses:
    small cat: [tabby, tiger cat, Persian cat, Siamese cat, Egyptian cat, cougar, lynx, cheetah]
    big cat: [leopard, snow leopard, jaguar, lion, tiger]
