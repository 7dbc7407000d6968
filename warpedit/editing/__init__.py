"""The operations behind the editor, where a learner and a workspace meet."""
