"""One file for each technique. To add one, give it a `STEP` or a `PROPOSAL` and list that in `refine/steps.py`."""
