# Chest X-rays of the COVID-19 Image Data Collection (Cohen et al. 2020), with the backbone, prompts
# and settings of DAT and TIE. Set data.root to a clone of ieee8023/covid-chestxray-dataset.
data:
  dataset: covid
  unit: patientid
model:
  name: hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224
methods: [zero_shot, group_prompts, tie, dat_star, dat]
settings:
  dat: {n: 40, k: 10, lambda_: 10, pool: [train]}
  dat_star: {n: 40, k: 10, lambda_: 10, pool: [train]}
task:
  classes: [other, COVID-19]
  attributes: [female, male]
  # TIE's wording, although "other" includes pneumonia of other causes.
  phrases: {other: without, COVID-19: with}
  class_prompts: ["an X-ray image of a chest {class} Pneumonia"]
  attribute_prompts: ["An X-ray image from a {attribute}"]
  group_prompts: ["an X-ray image of a chest {class} Pneumonia from a {attribute}"]
