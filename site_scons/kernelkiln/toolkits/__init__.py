"""Finding, fitting and fetching toolkits; architectures as people type them, and the GPUs present."""
