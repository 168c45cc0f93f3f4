"""The files between the launcher and the ranks: the run folder and its records. Both import this, without torch."""
