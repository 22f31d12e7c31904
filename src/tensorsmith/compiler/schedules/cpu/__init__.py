"""The default schedules for CPUs."""
