"""The pretrained models.

clip and blip are the LightningModules. A backbone comes from_open_clip (with open_clip_files)
or from_transformers. fast is the one way in for clip_swaps and blip_swaps.
"""
