"""Run a command under a memory cap, and print its exit status, seconds and peak bytes as JSON.

usage: measure.py SECONDS COMMAND...

The status is null if the command was stopped after SECONDS. With 0, it may take any time.
A child inherits its parent's peak, so this parent stays small.
"""

import json
import resource
import subprocess
import sys
import time

MEMORY_CAP = 16 << 30

if __name__ == "__main__":
    inherited, _ = resource.getrlimit(resource.RLIMIT_DATA)
    cap = MEMORY_CAP if inherited == resource.RLIM_INFINITY else min(inherited, MEMORY_CAP)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    start = time.perf_counter()
    try:
        status = subprocess.call(sys.argv[2:], stdout=sys.stderr, timeout=float(sys.argv[1]) or None)
    except subprocess.TimeoutExpired:
        status = None
    seconds = time.perf_counter() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(json.dumps({"status": status, "seconds": seconds, "peak": peak}))
