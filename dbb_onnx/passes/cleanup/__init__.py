"""Edits that change no arithmetic."""
