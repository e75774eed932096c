"""Speech to text on a device."""
