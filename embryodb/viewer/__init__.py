"""The three.js viewer, and meshes to and from Blender."""
