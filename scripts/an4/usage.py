"""Runs a command, and writes its CPU time and its peak resident memory to a file. Usage: usage.py FILE COMMAND..."""

import json
import os
import sys

_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as out:
    json.dump(
        {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1), "peak_mb": usage.ru_maxrss * 1024 // 10**6}, out
    )
sys.exit(os.waitstatus_to_exitcode(status))
