"""Folders of clips, turned into what a speech model takes."""
