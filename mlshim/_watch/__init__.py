"""Notices trouble inside a trainer: crashes, hangs and preemption."""
