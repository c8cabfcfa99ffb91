"""CopyNet and the pointer-generator."""
