"""Turns a spec, its task and the hardware into a `Plan`: every "auto" settled, and the memory estimated.

It writes only the DeepSpeed and accelerate configs (configs.py) and a run's memory limits (budget.py).
"""
