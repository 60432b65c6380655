"""Plans and conversions as custom calls. Nothing here knows a cost."""
