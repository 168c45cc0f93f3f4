"""Makes a Trainer or accelerate script, written for whole copies of its models, correct under ZeRO.

Such a script runs frozen models beside the prepared one, saves and samples on the main rank alone, and clips its
gradients after the backward pass. The modules here wrap the libraries' calls so that all of that works.
"""
