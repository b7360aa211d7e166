"""What it takes to run a model, whichever runtime does it."""

from collections.abc import Mapping
from typing import Any, Protocol

Feed = Mapping[str, Any]


class Runner(Protocol):
    """A model that is ready to run."""

    def run(self, feed: Feed, origin: str = "a sample") -> dict[str, Any]:
        """The outputs by name. `origin` says where the feed is from, for the message if the run fails."""
