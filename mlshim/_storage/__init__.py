"""Talks to the bucket, and keeps nothing on disk."""
