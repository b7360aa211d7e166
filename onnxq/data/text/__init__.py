"""Texts as a source. `source` opens them, `files` and `records` read them, and `tokenizer` encodes them."""
