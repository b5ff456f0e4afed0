"""How contractions are cut into tiles on each kind of device."""
