"""Every option of every command. Nothing here imports torch, so mistakes are reported at once."""
