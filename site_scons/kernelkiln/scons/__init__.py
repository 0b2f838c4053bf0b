"""The SCons tool."""
