"""The HTTP server and its page: a request in, one call to the editor, JSON out."""
