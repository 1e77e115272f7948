"""Runs a job's spec on this machine, and judges it.

The code is installed (`environment`) and run against the local cloud (`buckets`, `cluster`, `attempt`). The `judge_*`
modules turn what was seen into findings, and `verdict` sums them up. `observer` and `scan` run under the job's Python,
without mlshim.
"""
