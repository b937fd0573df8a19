"""Changes to a method's scores, which are applied in turn before any threshold."""
