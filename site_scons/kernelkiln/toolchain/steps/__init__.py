"""Running the steps of one compile. Workers run this, so it keeps to the standard library."""
