"""Starting one run or a grid of them, and their tables."""
