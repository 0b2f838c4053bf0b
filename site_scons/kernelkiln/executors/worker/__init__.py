"""The process that supervises one compile. It starts once a job, so it keeps to the standard library."""
