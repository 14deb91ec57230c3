"""The Python API. It only passes descriptors and data: every decision is made in another process."""
