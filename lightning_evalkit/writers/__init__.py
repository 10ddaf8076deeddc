"""Everything that writes a report out. Nothing here imports Lightning."""
