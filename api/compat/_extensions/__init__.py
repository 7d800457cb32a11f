"""Classes that stand-ins hand to programs. Stored pickles name them by these modules."""
