"""Special instructions show on a known product that they work, before any graph uses them."""
