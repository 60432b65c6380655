"""ScaledArray, and what rearranges one without arithmetic."""
