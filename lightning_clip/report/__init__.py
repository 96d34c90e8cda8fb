"""Results as people read them: terminal, files, HTML, figures and Weights & Biases."""
