"""`Engine`: every model of a job in one ZeRO-3 engine. It runs on the ranks, and knows nothing of tasks.

No other package imports DeepSpeed. The launcher uses only optimizers.py, which does not either.
"""
