"""Results as people read them: terminal, files, HTML, figures and Weights & Biases.

Each command has a package or a module of its name. The other modules are what those share.
"""
