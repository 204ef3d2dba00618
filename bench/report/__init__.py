"""Turns the peer benchmark's results into tables and a plot."""
