"""Folders of images as a source. `source` opens them, `files` decodes them, and `resizing` fits their size."""
