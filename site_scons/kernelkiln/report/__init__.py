"""Progress, diagnoses and reports: the only layer that prints."""
