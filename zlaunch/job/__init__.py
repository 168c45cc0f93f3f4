"""The launcher's side of a job: it prepares, plans and resumes, then follows the ranks. No rank imports this."""
