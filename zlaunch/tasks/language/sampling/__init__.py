"""Sampling for rollouts. sampler.py has the interface, and model_sampler.py its one back end."""
