"""The embedded backend: transformers' own model classes, in this process."""
