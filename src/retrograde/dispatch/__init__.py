"""From a call to a plan: arguments, adjoints, overloads, aliasing, and the fast path."""
