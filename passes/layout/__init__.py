"""The order in which each value lies in memory, and the copies that this takes."""
