"""Carries log records to Cloud Logging."""
