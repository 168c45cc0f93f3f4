"""Images and their captions: found, checked, sorted into buckets and decoded."""
