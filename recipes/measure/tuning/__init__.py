"""What tuning gains as a catalogue grows."""
