"""`Engine`: every model of a job in one ZeRO-3 engine. The only importer of deepspeed; it knows nothing of tasks."""
