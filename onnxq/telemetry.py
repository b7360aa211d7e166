"""Turning onnxruntime's telemetry off. Its official builds upload events, with error texts and tensor names."""

import os
import sys

_SWITCH = "ORT_DISABLE_TELEMETRY"


def turn_off_telemetry() -> None:
    """Turn it off for this process and its children, unless the user has set ORT_DISABLE_TELEMETRY."""
    if os.environ.get(_SWITCH):
        return
    os.environ[_SWITCH] = "1"
    # onnxruntime reads the variable only when it is imported. If it already was, stop the events of its sessions.
    onnxruntime = sys.modules.get("onnxruntime")
    stop_events = getattr(onnxruntime, "disable_telemetry_events", None)
    if stop_events is not None:
        stop_events()
