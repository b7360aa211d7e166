"""Turning onnxruntime's telemetry off. Its official builds upload events, with error texts and tensor names."""

import os
import sys

_SWITCH = "ORT_DISABLE_TELEMETRY"


def turn_off_telemetry() -> None:
    """Do so for this process and its children, unless the user has set the variable."""
    if os.environ.get(_SWITCH):
        return
    os.environ[_SWITCH] = "1"
    # It reads the variable only as it starts. After that, this stops the events of each session.
    if stop_events := getattr(sys.modules.get("onnxruntime"), "disable_telemetry_events", None):
        stop_events()
