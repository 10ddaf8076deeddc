"""What a step passes to its losses, and how it masks them."""
