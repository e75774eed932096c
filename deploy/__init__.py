"""Build bundles, push them and run them."""
