"""Ranks: their one start-up, their devices and links, and the watchdog."""
