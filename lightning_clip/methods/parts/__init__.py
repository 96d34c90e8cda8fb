"""What several methods share, or what would crowd one. None of these is a method."""
