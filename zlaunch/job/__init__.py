"""Runs in the launcher: it prepares, plans and resumes a job, and shows its progress. No rank imports this."""
