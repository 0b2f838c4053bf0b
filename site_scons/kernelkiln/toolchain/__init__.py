"""All knowledge of nvcc and the host compiler: targets, flags, steps, logs, and finding or fetching toolkits."""
