"""A bundle on a device: running it there, and testing its known answer."""
