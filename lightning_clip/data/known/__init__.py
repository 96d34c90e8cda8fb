"""Published datasets, read in the layouts that they are distributed in."""
