"""The workspace, exports, the Hub, the model card and the report."""
