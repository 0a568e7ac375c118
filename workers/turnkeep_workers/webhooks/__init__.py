"""Delivers the committed webhook events to their endpoints."""
