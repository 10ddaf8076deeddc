"""What each kind of figure shows, worked out from reports. Nothing here draws."""
