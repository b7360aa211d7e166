"""The options of one job, with a value for each."""

from onnxq.options.recipe import Recipe, with_defaults

Settings = Recipe


def default_settings(target: str) -> Settings:
    """The settings of a job with samples and no options."""
    return with_defaults(Recipe(target=target))
