"""Exports, the Hub, the card and the report."""
