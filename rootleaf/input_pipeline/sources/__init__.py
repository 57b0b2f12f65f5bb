"""Listing what a folder, manifest, archive or tfds data set holds."""
