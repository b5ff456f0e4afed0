"""Running a program on a device."""
