"""The IR as text. Nothing here decides anything."""
