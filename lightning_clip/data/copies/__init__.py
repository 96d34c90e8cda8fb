"""Finding the images that are one picture, re-saved or resized."""
