"""Recipes, protocols, tables and plots."""
