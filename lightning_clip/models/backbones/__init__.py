"""Pretrained image-text models behind one interface, whichever library they come from."""
