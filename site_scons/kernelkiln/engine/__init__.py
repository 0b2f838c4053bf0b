"""From items to objects. It knows nothing of manifests, SCons or other build tools."""
