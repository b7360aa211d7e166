"""The jobs from end to end, each in the file of its name, and their stages. Start reading at `quantize.py`."""
