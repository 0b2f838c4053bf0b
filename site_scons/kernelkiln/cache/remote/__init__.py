"""A shared store behind the cache. It is only ever asked to get or to put one key."""
