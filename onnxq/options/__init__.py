"""The user's `Recipe`, and the `Settings` that one job resolves it into."""
