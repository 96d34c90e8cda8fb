"""Results as people read them: the terminal, the page, W&B and the output folder."""
