"""Membership inference and auditing."""
