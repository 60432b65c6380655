"""Products and plans as data, and the parts that families build plans from. Nothing traces."""
