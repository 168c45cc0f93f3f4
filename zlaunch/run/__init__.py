"""The run folder and its records, through which the ranks report to the launcher. Nothing here imports torch."""
