"""Models without their weights: built from configs, and matched with their files before anything is loaded."""
