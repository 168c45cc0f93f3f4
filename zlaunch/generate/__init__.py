"""Tries a result: finds what in a folder can be used, loads it with the stock loaders, and answers or draws."""
