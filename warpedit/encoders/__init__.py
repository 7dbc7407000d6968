"""Models of several libraries, for photos and for text, behind one protocol."""
