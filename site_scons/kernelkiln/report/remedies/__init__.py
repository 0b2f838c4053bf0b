"""The changes that a report can advise, by what they change."""
