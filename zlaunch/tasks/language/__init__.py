"""Tasks on language models. Each is one file on the base in `base.py`."""
