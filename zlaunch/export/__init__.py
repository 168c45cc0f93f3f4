"""One writer for each format of a result. Training, rescue and custom code all save through these."""
