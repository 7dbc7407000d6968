"""What "unknown" rejects, and what finding in a library finds."""
