"""The operations behind the editor, where a trainer and a workspace meet."""
