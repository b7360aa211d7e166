"""The techniques beyond textbook calibration, one a file. `search.steps` has the order that they are tried in."""
